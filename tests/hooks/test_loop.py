"""A plain PyTorch loop, of 12 steps with a save after every fourth."""

import pytest

from tests.callbacks.running import steps
from tests.hooks.unedited import OWN_SCRIPTS, UneditedJob, hooked


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with hooked(tmp_path_factory.mktemp("hooks"), "torch._dynamo") as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return UneditedJob(server, OWN_SCRIPTS / "plain.py", tmp_path)


def figures(attempt):
    assert attempt.counts.notes == ()
    [training] = attempt.counts.trainings
    return training.first, training.last, training.saved


@pytest.mark.parametrize(
    "plan",
    [{}, {"optimizer": "SGD"}, {"optimizer": "SGD", "renames": True}, {"other_steps": 5}],
    ids=str,
)
def test_steps_are_counted_on_from_the_save_that_is_loaded(job, plan):
    killed = job.run({"step 11": "SIGKILL"}, **plan)
    assert figures(killed) == (0, 10, 8)
    resumed = job.run(resume="last.pt", **plan)
    assert (resumed.codes, figures(resumed)) == ([0], (8, 12, 12))
    assert resumed.counts.latest.name == killed.counts.latest.name


@pytest.mark.parametrize("count", [1, 10])
def test_steps_before_the_load_do_not_count(job, count):
    job.run({"step 12": "SIGKILL"}, every=11)
    assert figures(job.run(resume="last.pt", dummy_steps=count)) == (11, 12, 12)


def test_an_older_copy_may_be_resumed(job):
    job.run({"step 11": "SIGKILL"}, optimizer="SGD", best=4)
    assert figures(job.run(optimizer="SGD", resume="best.pt")) == (4, 12, 12)


def test_a_save_that_was_never_renamed_is_not_missed(job):
    plan = {"optimizer": "SGD", "renames": True, "draft": "last.pt.tmp"}
    job.run({"rename 8": "SIGKILL"}, **plan)
    assert figures(job.run(resume="last.pt", **plan)) == (4, 12, 12)


def test_a_loop_may_be_done_again_once_it_has_finished_but_not_once_it_has_failed(job):
    job.settings["programs"] = []  # as in a script
    assert job.run().counts.latest.finished
    assert job.run(exits=8).codes == [3]
    assert job.run().ending == "refused"


def test_the_command_itself_has_not_finished_if_it_runs_again(job):
    assert job.run().codes == [0]
    assert job.run().ending == "refused"


def test_another_loop_with_a_file_of_its_own_is_not_ended(job):
    job.run({"step 11": "SIGKILL"}, name="fold-0.pt")
    assert job.run(name="fold-1.pt").story == ("unmarked", steps(1, 12))


def test_only_the_trained_models_evaluation_is_one(job):
    assert job.run({"step 3": "SIGKILL"}).counts.latest.evaluation_seconds == 0
    assert job.run({"evaluation 4": "SIGKILL"}).counts.latest.phase == "evaluation"
    assert job.run({"step 5": "SIGKILL"}).counts.latest.phase == "step"


def test_a_compiled_step_is_not_harmed(job):
    attempt = job.run(compiled=True)
    assert (attempt.codes, attempt.steps, attempt.counts.notes) == ([0], steps(1, 12), ())


@pytest.mark.parametrize(
    ("plan", "last"),
    [({}, 4), ({"renames": True}, 4), ({"name": "{}.pt"}, 4), ({"every": 8}, 8)],
    ids=str,
)
def test_a_loop_that_starts_over_is_ended_before_it_replaces_the_save(job, plan, last):
    job.run({"step 11": "SIGKILL"}, **plan)
    saves = {path: path.read_bytes() for path in job.directory.glob("[!f]*.pt")}
    refused = job.run(**plan)
    assert refused.story == ("refused", steps(1, last))
    assert "Set resilience.resumeArgs" in refused.refusal
    assert saves == {path: path.read_bytes() for path in job.directory.glob("[!f]*.pt")}
    for path in saves:
        path.rename(path.with_suffix(".old"))
    assert job.run(**plan).story == ("unmarked", steps(1, 12))


@pytest.mark.parametrize(
    ("saver", "loader"),
    [("safetensors", "load_file"), ("safetensors", "safe_open"), ("shards", "shards")],
)
def test_so_is_one_that_saves_in_another_format_unless_it_resumes(server, tmp_path, saver, loader):
    job = UneditedJob(server, OWN_SCRIPTS / "formats.py", tmp_path)
    assert figures(job.run({"step 11": "SIGKILL"}, saver=saver)) == (0, 10, 8)
    assert job.run(saver=saver).story == ("refused", steps(1, 4))
    resumed = job.run(saver=saver, loader=loader)
    assert (resumed.codes, figures(resumed)) == ([0], (8, 12, 12))


def test_it_may_start_over_if_nothing_was_saved_or_no_rule_runs_it_again(job):
    job.run({"step 7": "SIGKILL"}, every=8)
    assert job.run({"step 11": "SIGKILL"}, every=8).steps == steps(1, 11)
    job.settings["reruns"] = False
    assert job.run(every=8).story == ("unmarked", steps(1, 12))


def test_sigterm_waits_for_the_end_of_a_save(job):
    stopped = job.run(signal_in_save=8)
    assert (stopped.codes, figures(stopped)) == ([-15], (0, 8, 8))
    assert job.run(resume="last.pt").steps == steps(9, 12)


def test_a_slow_exit_is_in_no_phase_that_could_hang(job):
    with job.hanging({"exit": "pause on rank 0"}) as pulses:
        assert pulses[0]["phase"] is None


def test_a_slow_thread_of_gloos_does_not_abort_the_exit(server, tmp_path):
    job = UneditedJob(server, "slow_gloo.py", tmp_path)
    for _ in range(5):
        attempt = job.run(ranks=2, keeps_group=True, last="vote")
        assert (attempt.codes, "slowed" in attempt.journal) == ([0, 0], True), attempt.log
