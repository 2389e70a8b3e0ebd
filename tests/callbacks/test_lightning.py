"""SaveOnStop in the real Lightning: two epochs of 4 steps, with a save after every third step."""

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

EACH_EPOCH = {"save_last": True}
BY_STEPS = {"max_epochs": -1, "max_steps": 11}
# The moments of the stops, and the plan. The data are shuffled, and the model has dropout.
EXACT = {
    "epochs": (["step 2", "evaluation 4", "step 7"], {"options": {"max_epochs": 3}}),
    "steps": (["epoch 4", "step 6"], {"options": BY_STEPS, "plateau": True}),
    "two-ranks": (
        ["step 7"],
        {"ranks": 2, "shares": 2, "workers": 1, "options": {"use_distributed_sampler": True}},
    ),
    "generator": (["step 6"], {"generator": True, "options": {"val_check_interval": 2}}),
    "persistent": (["step 3", "step 7"], {"workers": 1, "loader": {"persistent_workers": True}}),
    "stream": (["step 6"], {"stream": True}),
    "weights-only": (["step 2"], {"keeper": EACH_EPOCH | {"save_weights_only": True}}),
}


@pytest.fixture(scope="module")
def server():
    with warm("lightning.pytorch", "pytorch_lightning", "torch._dynamo") as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return Job(server, "with_lightning.py", tmp_path)


@pytest.mark.parametrize(
    ("moment", "last", "plan"),
    [
        ("step 2", 2, {"ranks": 2}),
        ("step 5", 5, {"workers": 1, "package": "pytorch_lightning"}),
        ("step 4", 4, {"patience": 9, "keeper": EACH_EPOCH}),
        ("evaluation 4", 4, {"ranks": 2, "patience": 9, "keeper": {"monitor": "score"}}),
        ("evaluation 4", 4, {"options": {"max_epochs": -1, "max_steps": 8}}),
        ("evaluation 2", 2, {"options": {"val_check_interval": 2}}),
        ("epoch 4", 4, {"patience": 9}),
        ("step 4", 4, {"options": {"max_epochs": -1, "max_steps": 8, "limit_val_batches": 0}}),
        ("step 2", 2, {"keeper": None}),
        ("step 2", 2, {"keeper": None, "options": {"logger": True}}),
        ("step 2", 2, {"keeper": None, "options": {"enable_checkpointing": False}}),
        ("step 5", 5, {"keeper": {"every_n_train_steps": 3, "save_last": "link"}}),
        ("step 2", 2, {"keeper": EACH_EPOCH | {"save_on_exception": True}}),
        ("start", 0, {"ranks": 2}),
    ],
    ids=lambda value: "" if isinstance(value, int) else str(value),
)
def test_a_stop_loses_no_step_no_validation_and_no_epochs_end(job, moment, last, plan):
    stopped = job.run({moment: "SIGTERM"}, **plan)
    assert stopped.story == ("stopped", steps(1, last))
    resumed = job.run(**plan)
    assert resumed.story == ("done", steps(last + 1, 8))
    both = stopped.journal + resumed.journal
    assert {"epoch 4", "epoch 8"} <= set(both)
    if "limit_val_batches" not in plan.get("options", {}):
        assert max(each.journal.count("evaluation 4") for each in (stopped, resumed)) == 4


@pytest.mark.parametrize("case", EXACT)
def test_stops_change_nothing_in_the_weights(job, case):
    check_that_stops_change_nothing(job, EXACT[case][0], **EXACT[case][1])


def test_the_oldest_version(tmp_path):
    with warm("lightning.pytorch", "torch._dynamo", older="lightning-2.5") as server:
        for case in ("epochs", "steps", "two-ranks"):
            job = Job(server, "with_lightning.py", tmp_path / case)
            *_, last = check_that_stops_change_nothing(job, EXACT[case][0], **EXACT[case][1])
    assert "Lightning 2.5." in last.log


def test_a_version_that_is_too_old_is_refused(tmp_path):
    with warm("lightning.pytorch", older="lightning-2.4") as server:
        refused = Job(server, "with_lightning.py", tmp_path).run()
    assert refused.story == ("exit codes [1]", [])
    assert "needs Lightning 2.5 or later" in refused.log


def test_a_strategy_that_starts_its_own_processes_is_refused(job):
    refused = job.run(options={"strategy": "ddp_spawn"})
    assert refused.story == ("exit codes [1]", [])
    assert 'use strategy="ddp"' in refused.log


def test_a_kill_in_a_sharded_save_leaves_the_one_before(job):
    plan = {"ranks": 2, "sharded": True, "keeper": {"save_top_k": 0}}
    assert job.run({"step 2": "SIGTERM"}, **plan).ending == "stopped"
    assert -9 in job.run({"step 5": "SIGTERM", "shards 5": "SIGKILL"}, **plan).codes
    check_that_stops_change_nothing(job, ["step 7"], first=3, **plan)
    assert job.saved() == ["last.ckpt"]


def test_ranks_that_find_different_checkpoints_all_fail(job):
    plan = {"ranks": 2, "own_disks": True}
    assert job.run({"step 2": "SIGTERM"}, **plan).ending == "stopped"
    failed = job.run(**plan)
    assert failed.story == ("exit codes [1, 1]", [])
    assert "rank 0 finds step 2, rank 1 finds none" in failed.log


@pytest.mark.parametrize("resume", [None, "start.ckpt"])
def test_a_job_resumes_its_own_newer_save_until_it_has_succeeded(job, resume):
    job.run({"step 2": "SIGTERM"})
    shutil.move(job.out / "last.ckpt", job.directory / "start.ckpt")
    first = 3 if resume else 1
    assert job.run({"step 5": "SIGTERM"}, resume=resume).steps == steps(first, 5)
    assert job.run(resume=resume).story == ("done", steps(6, 8))
    assert job.run(resume=resume).story == ("done", steps(first, 8))


def test_a_resume_from_an_early_stop_takes_no_step(job):
    plan = {"patience": 1, "options": {"max_epochs": 9}}
    assert job.run({"epoch 8": "SIGTERM", "final": "SIGKILL"}, **plan).ending == "killed"
    assert job.run(**plan).story == ("done", [])


def test_a_second_fit_without_the_callback_dies_of_the_signal(job):
    attempt = job.run(twice="without the callback")
    assert (attempt.codes, attempt.done, "again" in attempt.journal) == ([-15], False, True)


def test_a_stop_waits_for_the_accumulated_step(job):
    options = {"accumulate_grad_batches": 2}
    stopped = job.run({"step 1": "SIGUSR1"}, options=options)
    assert (stopped.ending, stopped.journal.count("step 1")) == ("stopped", 2)
    assert job.run(options=options).story == ("done", steps(2, 4))


def test_each_stop_overwrites_only_this_runs_last_checkpoint(job):
    job.out.mkdir()
    (job.out / "last.ckpt").write_text("of another run")
    job.run({"step 1": "SIGTERM"}, resume=None, keeper={"save_top_k": 0})
    assert job.run({"step 2": "SIGTERM"}, keeper={"save_top_k": 0}).steps == [2]
    assert job.saved() == ["last-v1.ckpt", "last.ckpt"]
    assert (job.out / "last.ckpt").read_text() == "of another run"


def test_the_stop_file_alone(job):
    job.variables["DISPATCH_STOP_SIGNAL"] = "none"
    assert job.run({"start": "file"}, ranks=2).story == ("stopped", [])


def test_under_its_slurm_detection_sigusr1_is_a_stop_and_no_requeue(job):
    slurm = {"NTASKS": 1, "JOB_ID": 1, "JOB_NAME": "a", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    job.variables |= {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    assert job.run({"step 2": "SIGUSR1"}).story == ("stopped", steps(1, 2))
    assert list(job.directory.glob("hpc_*")) == []


@pytest.mark.parametrize("moment", ["step 8", "evaluation 8", "final"])
def test_a_stop_at_the_very_end_is_done(job, moment):
    assert job.run({moment: "SIGTERM"}).story == ("done", steps(1, 8))


def test_a_kill_in_the_final_save_after_a_stop_costs_no_step_and_adds_none(job):
    assert job.run({"step 8": "SIGTERM", "final": "SIGKILL"}).ending == "killed"
    assert job.run().story == ("done", [])


def test_early_stopping_is_done_even_with_a_stop(job):
    attempt = job.run({"epoch 8": "SIGTERM"}, patience=1, options={"max_epochs": 9})
    assert attempt.story == ("done", steps(1, 8))


def test_a_stop_in_a_second_fit_is_not_done(job):
    assert job.run({"again": "SIGTERM"}, twice=True).ending == "stopped"


def test_max_time_is_not_done_and_each_attempt_has_all_of_it(job):
    """A busy machine can run out of time before the slow step."""
    plan = {"ranks": 2, "options": {"max_time": {"seconds": 3}}}
    first = job.run(slow=2, **plan)
    assert (first.ending, job.stop_file.exists()) == ("stopped", True)
    assert first.steps in ([1], [1, 2])
    second = job.run(**plan)
    assert second.steps[:2] == [first.steps[-1] + 1, first.steps[-1] + 2]


@pytest.mark.parametrize(
    ("at", "whole"),
    [
        ({"save 3 last": "SIGKILL"}, 0),
        ({"save 6 last": "SIGKILL"}, 3),
        ({"step 5": "SIGTERM", "save 5 last": "SIGKILL"}, 3),
    ],
    ids=["first", "periodic", "on-a-stop"],
)
def test_a_kill_in_a_save(job, at, whole):
    assert job.run(at).ending == "killed"
    assert job.run().story == ("done", steps(whole + 1, 8))
    assert not [name for name in job.saved() if "incomplete" in name]


@pytest.mark.parametrize("resume", ["last", "out/last.ckpt"])
def test_a_half_written_checkpoint_that_lies_there_is_set_aside(job, resume):
    job.run({"step 5": "SIGTERM"})
    cut_short(job.out / "last.ckpt")
    assert job.run(resume=resume).story == ("done", steps(4, 8))
    assert "incomplete-last.ckpt" in job.saved()


def test_outside_dunscaith_it_does_nothing(job):
    job.variables = {}
    attempt = job.run(options={"max_time": {"seconds": 0}})
    assert (attempt.ending, attempt.journal[-1]) == ("unmarked", "handlers")
    assert job.run({"step 2": "SIGUSR1"}).codes == [-10]


def test_members_of_a_sweep_share_no_checkpoint(job):
    check_that_members_share_no_checkpoint(job)
