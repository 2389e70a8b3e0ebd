"""The real Lightning with no callback and no resume. It takes two epochs of 4 steps."""

import csv
import shutil

import pytest

from tests.callbacks.running import check_that_stops_change_nothing, cut_short, steps
from tests.callbacks.test_lightning import EXACT
from tests.hooks.unedited import UneditedJob, hooked

DEFAULTS = {"keeper": None, "options": {"logger": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    modules = ("lightning.pytorch", "pytorch_lightning", "torch._dynamo", "torch.utils.tensorboard")
    with hooked(tmp_path_factory.mktemp("hooks"), *modules) as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return UneditedJob(server, "with_lightning.py", tmp_path)


@pytest.mark.parametrize("case", EXACT)
def test_stops_change_nothing_in_the_weights(job, case):
    check_that_stops_change_nothing(job, EXACT[case][0], **EXACT[case][1])


@pytest.mark.parametrize(
    "plan",
    [
        {"package": "pytorch_lightning"},
        {"keeper": None, "options": {"enable_checkpointing": False}},
        {"resume": "last"},
        {"pickles": True},
    ],
    ids=str,
)
def test_a_stop_loses_no_step(job, plan):
    check_that_stops_change_nothing(job, ["step 2", "step 7"], **plan)


def test_with_the_defaults_a_crash_resumes_the_epochs_save_in_one_tensorboard_run(job):
    [killed] = job.run({"step 7": "SIGKILL"}, **DEFAULTS).counts.trainings
    assert (killed.last, killed.saved, killed.total) == (6, 4, 8)
    assert min(killed.step_seconds, killed.evaluation_seconds, killed.save_seconds) > 0
    assert job.run(**DEFAULTS).story == ("done", steps(5, 8))
    [run] = job.directory.glob("lightning_logs/*")
    assert (run / "checkpoints/epoch=1-step=8.ckpt").exists()
    plain = job.without_dunscaith()
    plain.run(**DEFAULTS)
    assert job.weights() == plain.weights()


def test_another_jobs_checkpoint_is_not_resumed_even_under_our_name(job):
    job.run({"step 7": "SIGTERM"})
    theirs = (job.out / "last.ckpt").read_bytes()
    shutil.rmtree(job.out)
    job.become_another()
    assert job.run({"step 5": "SIGTERM"}).steps == steps(1, 5)
    (job.out / "last.ckpt").write_bytes(theirs)
    assert job.run().steps == steps(4, 8)


def test_a_checkpoint_that_the_script_names_is_its_start_and_is_kept(job):
    job.run({"step 2": "SIGTERM"})
    base = (job.out / "last.ckpt").read_bytes()
    job.become_another()
    plan = {"keeper": {"every_n_train_steps": 3}, "resume": "out/last.ckpt"}
    assert job.run({"step 5": "SIGTERM"}, **plan).steps == steps(3, 5)
    assert job.run(**plan).story == ("done", steps(6, 8))
    assert (job.out / "last.ckpt").read_bytes() == base


@pytest.mark.parametrize("plan", [{}, {"ranks": 2, "sharded": True}], ids=["whole", "sharded"])
def test_a_rate_that_its_owner_has_changed_is_used_at_the_same_point_of_its_schedule(job, plan):
    plan = {"notes_rates": True, "keeper": {"save_top_k": 0}, **plan}
    assert job.run({"step 3": "SIGTERM"}, **plan).rates == ["0.1 0"] * 3
    job.settings["edition"] = "resubmitted"
    assert job.run({"step 5": "SIGTERM"}, rate=0.4, **plan).rates == ["0.4 0", "0.2 0"]
    assert job.run(rate=0.4, **plan).rates == ["0.2 0"] * 3


def test_a_torn_checkpoint_is_passed_over(job):
    job.run({"step 5": "SIGTERM"})
    cut_short(job.out / "last.ckpt")
    assert job.run().story == ("done", steps(4, 8))


def test_weights_alone_are_not_written_over(job):
    plan = {"keeper": {"every_n_train_steps": 3, "save_weights_only": True}}
    job.run({"step 5": "SIGKILL"}, **plan)
    assert job.run(**plan).story == ("refused", [])


def test_a_stops_checkpoint_goes_when_it_is_out_of_date(job):
    plan = {"keeper": {"save_top_k": 1}}
    for moment in ("step 2", "step 5"):
        job.run({moment: "SIGTERM"}, **plan)
    assert job.run(**plan).story == ("done", steps(6, 8))
    assert job.saved() == ["epoch=1-step=8.ckpt"]


def test_the_loggers_directory_tells_two_fits_apart_and_its_table_goes_on(job):
    assert job.run(keeper=None, table="fold-0").ending == "done"
    assert job.run({"step 2": "SIGTERM"}, keeper=None, table="fold-1").steps == [1, 2]
    assert job.run(keeper=None, table="fold-1").steps == steps(3, 8)
    [table] = job.directory.glob("logs/fold-1/*/metrics.csv")
    logged = [row["step"] for row in csv.DictReader(table.read_text().splitlines()) if row["loss"]]
    assert logged == list(map(str, range(8)))


def test_a_second_fit_does_not_get_the_firsts_weights(job):
    assert job.run({"again": "SIGKILL"}, twice=True).steps == steps(1, 8)
    again = job.run(twice=True)
    first, second = " ".join(again.journal).split("again")
    assert (again.ending, "step 1" in first, "step 1" in second) == ("done", False, True)


def test_sharded_state(job):
    plan = {"ranks": 2, "sharded": True, "keeper": {"save_top_k": 0}}
    check_that_stops_change_nothing(job, ["step 2"], **plan)


@pytest.mark.parametrize("outlasts_limit", [False, True])
def test_max_time_is_the_end_unless_a_rule_goes_on(job, outlasts_limit):
    job.settings["outlasts_limit"] = outlasts_limit
    attempt = job.run(slow=2, options={"max_time": {"seconds": 2}})
    assert (attempt.codes, attempt.done) == ([0], False)
    assert (job.stop_file.exists(), "final" not in attempt.journal) == (outlasts_limit,) * 2


def test_they_stand_aside_for_a_strategy_that_forks(job):
    attempt = job.run(options={"strategy": "ddp_fork"})
    assert attempt.story == ("unmarked", steps(1, 8))
    assert 'use strategy="ddp"' in attempt.counts.notes[0]
