"""SaveOnStop in the real Trainer, which takes 8 steps and saves after every third."""

import json

import pytest

from tests.callbacks.running import (
    Job,
    check_that_members_share_no_checkpoint,
    cut_short,
    steps,
    warm,
)

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
BEST = EVALUATING | {"load_best_model_at_end": True, "save_total_limit": 1}


@pytest.fixture(scope="module")
def server():
    with warm("transformers.trainer", "accelerate") as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return Job(server, "with_trainer.py", tmp_path / "job")


def weights(job):
    return (job.directory / "final.pt").read_bytes()


@pytest.mark.parametrize(
    ("moment", "last", "plan"),
    [
        ("step 4", 4, {"ranks": 2, "options": {"gradient_accumulation_steps": 2}}),
        ("step 5", 5, {"ranks": 2, "options": {"save_strategy": "no"}}),
        ("step 2", 2, {"options": {"dataloader_num_workers": 1}}),
        ("step 4", 4, {"options": BEST}),
        ("step 6", 6, {"options": EVALUATING | {"save_strategy": "best"}}),
        ("evaluation 3", 3, {"ranks": 2, "options": EVALUATING}),
        ("start", 0, {"ranks": 2}),
    ],
    ids=["accumulating", "epoch-end", "workers", "best", "only-best", "evaluating", "at-the-start"],
)
def test_a_stop_changes_nothing_in_the_result(job, tmp_path, moment, last, plan):
    plan = plan | {"options": {"metric_for_best_model": "loss"} | plan.get("options", {})}
    stopped = job.run({moment: "SIGTERM"}, **plan)
    assert stopped.story == ("stopped", steps(1, last))
    assert stopped.journal.count(f"evaluation {last}") <= 1
    assert job.run(**plan).story == ("done", steps(last + 1, 8))
    plain = Job(job.server, "with_trainer.py", tmp_path / "plain")
    plain.variables = {}
    assert plain.run(**plan).story == ("unmarked", steps(1, 8))
    assert weights(job) == weights(plain)


def test_the_stop_file_alone(job):
    job.variables["DISPATCH_STOP_SIGNAL"] = "none"
    assert job.run({"start": "file"}, ranks=2).story == ("stopped", [])


@pytest.mark.parametrize("moment", ["step 8", "evaluation 8", "final"])
def test_a_stop_at_the_very_end_is_done(job, moment):
    options = {"eval_strategy": "steps", "eval_steps": 8}
    assert job.run({moment: "SIGTERM"}, options=options).story == ("done", steps(1, 8))


def test_a_kill_in_the_final_save_after_a_stop_costs_no_step_and_adds_none(job):
    options = {"save_strategy": "no"}
    assert job.run({"step 8": "SIGTERM", "final": "SIGKILL"}, options=options).ending == "killed"
    assert job.run(options=options).story == ("done", [])


def test_early_stopping_is_done(job):
    assert job.run(options=BEST, early=1).story == ("done", steps(1, 6))


def test_a_stop_in_a_second_training_is_not_done(job):
    assert job.run({"again": "SIGTERM"}, twice=True).ending == "stopped"


def test_the_best_checkpoint_is_recorded_under_its_real_name(job):
    job.run({"step 4": "SIGTERM"}, options=BEST)
    assert job.saved() == ["checkpoint-3", "checkpoint-4"]
    for name in job.saved():
        state = json.loads((job.out / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == "out/checkpoint-3"


@pytest.mark.parametrize(
    ("at", "whole", "plan"),
    [
        ({"save 3": "SIGKILL"}, 0, {"resume": True}),
        ({"save 6": "SIGKILL"}, 3, {"ranks": 2}),
        ({"step 4": "SIGTERM", "save 4": "SIGKILL"}, 3, {}),
    ],
    ids=["first", "periodic", "on-a-stop"],
)
def test_a_kill_in_a_save(job, at, whole, plan):
    plan = plan | {"options": {"save_total_limit": 1}}
    assert job.run(at, **plan).ending == "killed"
    assert job.saved() == [f"checkpoint-{whole}"] * bool(whole)
    assert job.run(**plan).story == ("done", steps(whole + 1, 8))
    assert [path.name for path in job.out.iterdir()] == ["checkpoint-8"]


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("trainer_state.json", {"resume": True}),
        ("model.safetensors", {}),
        ("rng_state_1.pth", {"ranks": 2}),
    ],
)
def test_a_half_written_checkpoint_that_lies_there_is_set_aside(job, name, plan):
    job.run({"step 4": "SIGTERM"}, **plan)
    cut_short(job.out / "checkpoint-4" / name)
    assert job.run(**plan, options={"save_total_limit": 1}).story == ("done", steps(4, 8))
    assert job.saved() == ["checkpoint-8", "incomplete-checkpoint-4"]


def test_outside_dunscaith_it_does_nothing(job):
    job.variables = {}
    assert job.run().journal[-1] == "handlers"
    assert job.run({"step 4": "SIGTERM"}, resume=False).codes == [-15]


def test_members_of_a_sweep_share_no_checkpoint(job):
    check_that_members_share_no_checkpoint(job)
