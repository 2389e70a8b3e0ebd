"""The real W&B, offline, the real MLflow, on files, and the real TensorBoard."""

import pytest

from tests.hooks.unedited import OWN_SCRIPTS, UneditedJob, hooked


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    modules = ("wandb", "mlflow", "torch.utils.tensorboard")
    with hooked(tmp_path_factory.mktemp("hooks"), *modules) as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    job = UneditedJob(server, OWN_SCRIPTS / "tracked.py", tmp_path)
    job.variables["WANDB_MODE"] = "offline"
    return job


def runs(job, tracker, *names, **chosen):
    attempt = job.run(tracker=tracker, runs=names, chosen=chosen)
    assert (attempt.codes, attempt.counts.notes) == ([0], ())
    return [line.removeprefix("run ") for line in attempt.journal]


@pytest.mark.parametrize("tracker", ["wandb", "mlflow", "tensorboard"])
def test_each_run_is_the_same_in_every_attempt(job, tracker):
    [first] = runs(job, tracker, "a")
    again, second = runs(job, tracker, "a", "b")
    assert (again, second != first) == (first, True)
    job.become_another()
    assert runs(job, tracker, "a") != [first]


@pytest.mark.parametrize("tracker", ["wandb", "mlflow", "tensorboard"])
def test_a_script_may_skip_a_run(job, tracker):
    [first], [second] = runs(job, tracker, "a"), runs(job, tracker, "b")
    assert first != second
    assert runs(job, tracker, "b") == [second]


def test_two_processes_of_one_attempt_keep_a_run_each(job):
    first = runs(job, "mlflow", "a")
    job.settings["attempt"] -= 1
    assert runs(job, "mlflow", "a") != first


@pytest.mark.parametrize(("tracker", "key"), [("wandb", "id"), ("tensorboard", "log_dir")])
def test_a_run_that_the_script_has_chosen_is_left_alone(job, tracker, key):
    for name in ("one", "two"):
        assert runs(job, tracker, "a", **{key: name})[0].endswith(name)
