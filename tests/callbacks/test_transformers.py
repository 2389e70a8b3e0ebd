"""SaveOnStop in the real Trainer, which takes 8 steps and saves after every third."""

import json
import shutil

import pytest

from tests.callbacks.running import (
    Job,
    check_that_members_share_no_checkpoint,
    check_that_stops_change_nothing,
    cut_short,
    steps,
    warm,
)

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
BEST = EVALUATING | {"load_best_model_at_end": True, "save_total_limit": 1}
SIGTERM = "exit codes [-15]"
MODULES = ("transformers.trainer", "accelerate", "torch._dynamo")


@pytest.fixture(scope="module")
def server():
    with warm(*MODULES) as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return Job(server, "with_trainer.py", tmp_path / "job")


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
def test_a_stop_changes_nothing_in_the_result(job, moment, last, plan):
    plan = plan | {"options": {"metric_for_best_model": "loss"} | plan.get("options", {})}
    stopped, _ = check_that_stops_change_nothing(job, [moment], **plan)
    assert stopped.steps == steps(1, last)
    assert stopped.journal.count(f"evaluation {last}") <= 1


def test_the_stop_file_alone(job):
    job.variables["DISPATCH_STOP_SIGNAL"] = "none"
    assert job.run({"start": "file"}, ranks=2).story == ("stopped", [])


@pytest.mark.parametrize("moment", ["step 8", "evaluation 8", "final"])
def test_a_stop_at_the_very_end_is_done(job, moment):
    options = {"eval_strategy": "steps", "eval_steps": 8}
    assert job.run({moment: "SIGTERM"}, options=options).story == ("done", steps(1, 8))


def test_early_stopping_is_done(job):
    assert job.run(options=BEST, patience=1, best_at=3).story == ("done", steps(1, 6))


def check_early_stopping(job):
    """Step 2 is the best, and the patience runs out at step 6."""
    options = BEST | {"eval_steps": 2, "save_steps": 2, "eval_on_start": True}
    plan = {"options": options, "patience": 2, "best_at": 2}
    *_, last = check_that_stops_change_nothing(job, ["evaluation 4", "step 5"], **plan)
    assert last.steps == [6]


def check_a_resume_from_the_last_step(job):
    plan = {"options": {"save_strategy": "no"}}
    assert job.run({"step 8": "SIGTERM", "final": "SIGKILL"}, **plan).ending == "killed"
    assert job.run(**plan).story == ("done", [])


def check_two_ranks_that_evaluate_each_epoch(job):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "max_steps": 12}
    check_that_stops_change_nothing(job, ["step 5"], ranks=2, best_at=5, options=BEST | options)


def check_save_only_model(job):
    options = {"save_only_model": True, "save_total_limit": 1}
    job.run({"step 3": "SIGTERM"}, options=options)
    assert job.run({"step 7": "SIGKILL"}, options=options).steps == steps(4, 7)
    assert not (job.out / "checkpoint-6/optimizer.pt").exists()
    assert job.run(options=options).story == ("done", steps(4, 8))
    plain = job.without_dunscaith()
    plain.run(options=options)
    assert job.weights() == plain.weights()


IN_EVERY_VERSION = [
    check_early_stopping,
    check_a_resume_from_the_last_step,
    check_two_ranks_that_evaluate_each_epoch,
    check_save_only_model,
]


@pytest.mark.parametrize("check", IN_EVERY_VERSION)
def test_the_newest_version(job, check):
    check(job)


@pytest.mark.parametrize("version", ["4.46", "4.57"])
def test_an_older_version(tmp_path, version):
    with warm(*MODULES, older=f"transformers-{version}") as server:
        for check in IN_EVERY_VERSION:
            check(job := Job(server, "with_trainer.py", tmp_path / check.__name__))
        uneven = Job(server, "with_trainer.py", tmp_path / "uneven")
        options = {"gradient_accumulation_steps": 3}
        if version == "4.46":
            refused = uneven.run(options=options)
            assert refused.story == ("exit codes [1]", [])
            assert "divides an epoch's 10 batches" in refused.log
        else:
            check_that_stops_change_nothing(uneven, ["step 5"], options=options)
    assert f"transformers {version}." in (job.directory / "log").read_text()


def test_a_version_that_is_too_old_is_refused_only_under_dunscaith(tmp_path):
    with warm(*MODULES, older="transformers-4.45") as server:
        job = Job(server, "with_trainer.py", tmp_path)
        refused = job.run()
        assert refused.story == ("exit codes [1]", [])
        assert "needs transformers 4.46 or later" in refused.log
        assert job.without_dunscaith().run().steps == steps(1, 8)


def test_a_resume_from_an_early_stop_takes_no_step(job):
    plan = {"options": BEST | {"save_total_limit": 9}, "patience": 1, "best_at": 3}
    assert job.run({"final": "SIGKILL"}, **plan).story == ("killed", steps(1, 6))
    assert job.run(**plan).story == ("done", [])


def test_a_stops_checkpoint_does_not_become_the_best(job):
    options = BEST | {"eval_steps": 2, "save_steps": 4, "save_total_limit": 9}
    check_that_stops_change_nothing(job, ["step 2"], options=options, best_at=2)


def test_weights_alone_are_not_resumed_in_silence(job):
    options = {"save_only_model": True}
    job.run({"step 4": "SIGKILL"}, options=options)
    refused = job.run(options=options)
    assert refused.story == ("exit codes [1]", [])
    assert "out/checkpoint-3 has only weights" in refused.log


@pytest.mark.parametrize("resume", [None, "out/checkpoint-3"])
def test_a_job_resumes_its_own_newer_save_until_it_has_succeeded(job, resume):
    job.run({"step 7": "SIGTERM"}, resume=False)
    job.variables["DISPATCH_JOB_ID"] = "another"
    first = 4 if resume else 1
    assert job.run({"step 5": "SIGTERM"}, resume=resume).steps == steps(first, 5)
    assert job.run(resume=resume).story == ("done", steps(6, 8))
    assert job.run(resume=resume).story == ("done", steps(first, 8))


def test_ranks_with_disks_of_their_own_resume_one_step_or_all_fail(job):
    plan = {"ranks": 2, "own_disks": True, "options": {"save_on_each_node": True}, "resume": True}
    job.run({"step 2": "SIGTERM"}, **plan)
    assert job.run({"step 4": "SIGTERM"}, **plan).story == ("stopped", steps(3, 4))
    shutil.rmtree(job.directory / "disk-1")
    failed = job.run(**plan)
    assert failed.story == ("exit codes [1, 1]", [])
    assert "rank 0 finds step 4, rank 1 finds none" in failed.log


@pytest.mark.parametrize("trainer", ["CallsTrainer", "CallsItsLoop"])
def test_a_subclass_with_its_own_train_saves(job, trainer):
    assert job.run({"step 4": "SIGTERM"}, trainer=trainer).story == ("stopped", steps(1, 4))
    assert job.run(trainer=trainer).story == ("done", steps(5, 8))


def test_a_training_that_cannot_save_dies_of_the_signal(job):
    assert job.run({"step 4": "SIGTERM"}, trainer="CallsNothing").story == (SIGTERM, steps(1, 4))
    second = job.run(twice="without the callback")
    assert (second.ending, second.done, "again" in second.journal) == (SIGTERM, False, True)


def test_what_was_set_aside_is_not_pushed(job):
    job.run({"step 4": "SIGTERM"})
    cut_short(job.out / "checkpoint-4/model.safetensors")
    pushed = job.run(options={"push_to_hub": True})
    uploads = {line.split()[1] for line in pushed.journal if line.startswith("upload")}
    assert (pushed.ending, uploads) == ("done", {"model.safetensors", "training_args.bin"})
    assert "_incomplete-checkpoint-4" in job.saved()


def test_accelerates_automatic_naming_saves_where_it_is_told(server, tmp_path):
    job = Job(server, "background.py", tmp_path)
    assert job.run(writer="automatic_naming").journal == ["read 1", "read 2"]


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
