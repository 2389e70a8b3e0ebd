"""A survivor saves an unedited Trainer, which takes 12 steps and saves every fifth."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.callbacks.running import steps
from tests.hooks.unedited import OWN_SCRIPTS, UneditedJob, hooked

MODULES = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "torch._dynamo")
KILLS = int(os.environ.get("KILLS", 6))
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
PLATEAU["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.9}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with hooked(tmp_path_factory.mktemp("hooks"), *MODULES) as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return UneditedJob(server, OWN_SCRIPTS / "gpt.py", tmp_path)


def check_that_it_ends_as_if_unbroken(job, first, **plan):
    assert job.run(**plan).story == ("done", steps(first, 12))
    plain = job.without_dunscaith()
    plain.run(**plan)
    assert job.weights() == plain.weights()
    assert set(os.listdir(job.out)) - {"_kept-job"} == set(os.listdir(plain.out))


@pytest.mark.parametrize(
    ("moment", "event", "saved", "plan"),
    [
        ("step 8", "kill on rank 1", 7, {"ranks": 2}),
        ("step 8", "kill on rank 0", 7, {"ranks": 3}),
        ("step 3", "crash on rank 1", 2, {"ranks": 2, "lora": True}),
        ("update 8", "crash on rank 0", 8, {"ranks": 2}),
        ("evaluation 8", "kill on rank 0", 8, {"ranks": 2}),
        ("save 10", "kill on rank 0", 10, {"ranks": 2}),
        ("step 9", "kill on rank 0", 8, {"ranks": 2, "options": PLATEAU}),
        (
            "step 8",
            "kill on rank 0",
            7,
            {"ranks": 2, "options": {"gradient_accumulation_steps": 3}},
        ),
        ("end 7", "crash", 7, {}),
        ("step 8", "kill on rank 0", 7, {"ranks": 2, "average": "shared"}),
        ("evaluation 8", "crash", 8, {"options": {"save_strategy": "no"}}),
        ("step 8", "kill on rank 1", 7, {"ranks": 2, "batch_norm": True}),
    ],
    ids=str,
)
def test_a_fault_loses_no_whole_step(job, moment, event, saved, plan):
    broken = job.run({moment: event}, **plan)
    assert broken.log.count("rescued step") == 1
    assert broken.counts.latest.saved == saved
    check_that_it_ends_as_if_unbroken(job, saved + 1, **plan)


@pytest.mark.parametrize("older", ["transformers-4.46", "transformers-4.57"])
def test_an_older_trainer_is_rescued(tmp_path, older):
    with hooked(tmp_path, *MODULES, older=older) as server:
        job = UneditedJob(server, OWN_SCRIPTS / "gpt.py", tmp_path)
        assert not job.run({"step 8": "kill on rank 0"}, ranks=2).counts.notes
        check_that_it_ends_as_if_unbroken(job, 8, ranks=2)


def test_kills_at_random_moments_change_no_weight(job):
    dice, plan = random.Random(1), {"ranks": 2, "options": {"max_steps": 30 * KILLS}}
    reached = 0
    for _ in range(KILLS):
        kill = (dice.randrange(2), reached + dice.randrange(1, 6), dice.uniform(0, 0.03))
        assert job.run(kill=kill, **plan).ending == "killed"
        assert reached - int((job.directory / "first-0").read_text()) <= 1
        ends = (path.read_text().split() for path in job.directory.glob("ends-*"))
        reached = max(int(step) for each in ends for step in each)
    plan["last"] = reached + 3
    assert reached - job.run(**plan).steps[0] + 1 <= 1
    plain = job.without_dunscaith()
    plain.run(**plan)
    assert job.weights() == plain.weights()


def test_a_rescue_leaves_the_periodic_save_and_replaces_only_the_last_rescue(job):
    job.run({"step 8": "crash"})
    assert job.saved() == ["checkpoint-5", "checkpoint-7"]
    job.run({"step 10": "crash"})
    assert job.saved() == ["checkpoint-5", "checkpoint-9"]
    assert "rescued" not in job.run({"step 11": "crash"}).log
    assert job.saved() == ["checkpoint-10"]


@pytest.mark.parametrize(
    ("moment", "plan", "reason"),
    [
        ("update 8", {}, "middle of an update"),
        ("average 8", {"average": "shared"}, "middle of an update"),
        ("step 8", {"poisoned": 7}, "not finite"),
        ("evaluation 8", {"averaged": True}, "changed since"),
    ],
)
def test_a_state_that_is_torn_or_not_finite_is_never_saved(job, moment, plan, reason):
    broken = job.run({moment: "crash"}, **plan)
    assert (broken.codes, job.saved()) == ([1], ["checkpoint-5"])
    assert broken.log.rstrip().endswith("RuntimeError: the loss is not a number")
    assert reason in "".join(broken.counts.notes)


@pytest.mark.parametrize("settings", [{"rescue": False}, {"reruns": False}], ids=str)
def test_there_is_no_rescue_where_none_is_wanted(job, settings):
    job.settings |= settings
    job.run({"step 8": "crash"})
    assert job.saved() == ["checkpoint-5"]


def test_no_rank_stands_in_for_a_file_that_each_writes(job):
    for step in (3, 8):
        broken = job.run({f"step {step}": "kill on rank 1"}, ranks=2, average="per rank")
        assert "cannot stand in" in broken.counts.notes[0]
    assert job.saved() == ["checkpoint-5"]


@pytest.mark.parametrize("save_every", [0, 1e-6])
def test_a_scripts_next_training_does_not_take_the_spare_for_its_last_save(job, save_every):
    job.settings["save_every"] = save_every
    journal = job.run({"step 8": "crash"}, tries_again=True).journal
    assert journal[journal.index("again") + 1] == "step 6"


def test_a_thread_saves_while_the_training_waits_for_a_hung_rank(job):
    with job.hanging({"step 8": "hang on rank 1"}, ranks=2) as pulses:
        assert pulses[1]["collectives"] < pulses[0]["collectives"]
        assert job.rescue()
        assert job.saved() == ["checkpoint-5", "checkpoint-7"]
    check_that_it_ends_as_if_unbroken(job, 8, ranks=2)


def test_a_false_alarm_changes_nothing(job):
    with job.hanging({"step 8": "pause on rank 1"}, ranks=2):
        assert job.rescue()
    plain = job.without_dunscaith()
    plain.run(ranks=2)
    assert (job.weights(), job.saved()) == (plain.weights(), plain.saved())


def test_a_late_rescue_does_not_land_under_a_later_attempt(job):
    with job.hanging({"step 8": "hang on rank 1"}, ranks=2):
        Path(job.settings["ledger"], "rescues-2").mkdir()
        assert not job.rescue()
    assert job.saved() == ["checkpoint-5"]


def test_nor_does_one_that_was_already_writing(job):
    hung = job.directory / "hung"
    with ThreadPoolExecutor() as pool:
        run = pool.submit(job.run, {"step 8": "crash", "save 7": "pause on rank 0"})
        job.wait_for(hung.exists)
        Path(job.settings["ledger"], "rescues-2").mkdir()
        hung.unlink()
    assert "a later attempt had begun" in run.result().counts.notes[0]
    assert os.listdir(job.out) == ["checkpoint-5"]


def test_another_rank_saves_when_the_first_cannot(job):
    at = {"step 8": "kill on rank 2", "save 7": "crash on rank 0"}
    job.run(at, ranks=3)
    assert job.saved() == ["checkpoint-5", "checkpoint-7"]


class TestSavesByTheClock:
    @pytest.fixture(autouse=True)
    def after_every_step(self, job):
        job.settings |= {"save_every": 1e-6, "rescue": False}

    def test_they_keep_their_newest_beside_the_limit_and_change_no_weight(self, job):
        plan = {"ranks": 2, "options": {"save_total_limit": 2, "save_steps": 3}}
        job.run({"step 9": "SIGKILL"}, **plan)
        assert job.saved() == ["checkpoint-3", "checkpoint-6", "checkpoint-8"]
        check_that_it_ends_as_if_unbroken(job, 9, **plan)

    def test_they_are_never_the_best_model(self, job):
        options = {"load_best_model_at_end": True, "save_steps": 8, "learning_rate": 0.2}
        job.run({"step 7": "SIGKILL"}, options=options)
        state = json.loads((job.out / "checkpoint-6/trainer_state.json").read_text())
        assert state["best_model_checkpoint"] is None
        check_that_it_ends_as_if_unbroken(job, 7, options=options)

    def test_a_script_that_saves_nothing_is_left_with_nothing(self, job):
        plan = {"options": {"save_strategy": "no"}}
        job.run({"step 7": "SIGKILL"}, **plan)
        check_that_it_ends_as_if_unbroken(job, 7, **plan)

    def test_they_have_what_a_callback_adds(self, job):
        job.run({"step 8": "SIGKILL"}, ranks=2, average="per rank")
        check_that_it_ends_as_if_unbroken(job, 8, ranks=2, average="per rank")

    def test_they_skip_weights_that_are_not_finite(self, job):
        job.run({"step 10": "SIGKILL"}, poisoned=7)
        assert job.saved() == ["checkpoint-5", "checkpoint-6"]

    def test_a_state_that_cannot_be_saved_still_trains(self, job):
        attempt = job.run(ranks=2, array_metric=True, options={"save_strategy": "no"})
        assert (attempt.ending, job.saved()) == ("done", ["_kept-job"])
        assert "not JSON serializable" in attempt.counts.notes[0]

    def test_they_give_way_where_the_quota_is_full(self, job):
        attempt = job.run(ranks=2, room=1, options={"save_steps": 99})
        assert attempt.story == ("done", steps(1, 12))
        assert "stopped saving by the clock" in attempt.counts.notes[0]
        assert os.listdir(job.out) == ["checkpoint-12"]
