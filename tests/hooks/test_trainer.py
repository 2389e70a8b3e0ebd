"""The real Trainer with no callback and no resume. It takes 8 steps, and saves every third."""

import json
import threading
import time

import pytest

from tests.callbacks import test_transformers as edited
from tests.callbacks.running import check_that_stops_change_nothing, cut_short, steps
from tests.cluster.handle import wait_for
from tests.hooks.unedited import OWN_SCRIPTS, UneditedJob, hooked


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with hooked(tmp_path_factory.mktemp("hooks"), *edited.MODULES) as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return UneditedJob(server, "with_trainer.py", tmp_path)


@pytest.fixture
def several(server, tmp_path):
    return UneditedJob(server, OWN_SCRIPTS / "several.py", tmp_path)


@pytest.mark.parametrize(
    "plan",
    [
        {"ranks": 2, "options": {"gradient_accumulation_steps": 2}},
        {"options": {"save_strategy": "no", "dataloader_num_workers": 1}},
        {"resume": False},
        {"resume": True},
        {"trainer": "CallsTrainer"},
        {"trainer": "CallsItsLoop"},
    ],
    ids=str,
)
def test_stops_change_nothing_in_the_result(job, plan):
    if plan.get("resume"):  # which fails under plain sbatch
        assert job.run({"step 2": "SIGTERM"}, **plan).ending == "stopped"
        assert job.run(**plan).story == ("done", steps(3, 8))
    else:
        check_that_stops_change_nothing(job, ["step 2", "step 5"], **plan)


@pytest.mark.parametrize("check", edited.IN_EVERY_VERSION)
def test_it_gets_what_the_callback_does(job, check):
    check(job)


def test_it_counts_steps_evaluations_and_saves(job):
    options = {"eval_strategy": "steps", "eval_steps": 3}
    [killed] = job.run({"step 6": "SIGKILL"}, options=options).counts.trainings
    assert (killed.first, killed.last, killed.saved, killed.total) == (0, 5, 3, 8)
    assert (killed.phase, killed.finished, killed.timed_steps) == ("step", False, 4)
    assert min(killed.step_seconds, killed.evaluation_seconds, killed.save_seconds) > 0
    [evaluating] = job.run({"evaluation 6": "SIGKILL"}, options=options).counts.trainings
    assert (evaluating.name, evaluating.first, evaluating.phase) == (killed.name, 3, "evaluation")
    [saving] = job.run({"save 6": "SIGKILL"}, options=options).counts.trainings
    assert (saving.last, saving.saved, saving.phase) == (6, None, "save")


def test_a_job_that_no_rule_runs_again_is_only_counted(job):
    job.settings["reruns"] = False
    stopped = job.run({"step 5": "SIGTERM"})
    assert (stopped.codes, stopped.counts.latest.last) == ([-15], 4)
    assert job.run().story == ("unmarked", steps(1, 8))


def test_another_jobs_checkpoint_is_not_resumed_unasked(job):
    job.run({"step 7": "SIGTERM"})
    job.become_another()
    assert job.run({"step 2": "SIGTERM"}).steps == [1, 2]
    assert job.run().story == ("done", steps(3, 8))


def test_a_checkpoint_that_the_script_names_is_its_start(job):
    job.run({"step 2": "SIGTERM"}, out="base")
    job.become_another()
    assert job.run({"step 5": "SIGTERM"}, resume="base/checkpoint-2").steps == steps(3, 5)
    assert job.run({"step 7": "SIGTERM"}, resume="base/checkpoint-2").steps == steps(6, 7)
    assert job.run(resume="out/checkpoint-3").steps == steps(4, 8)


def test_a_job_that_this_job_has_submitted_is_left_alone(job):
    job.variables["JOB"] = "8"
    assert job.run({"step 2": "SIGTERM"}).codes == [-15]


def test_a_torn_checkpoint_is_passed_over(job):
    job.run({"step 5": "SIGTERM"})
    cut_short(job.out / "checkpoint-5/model.safetensors")
    assert job.run().story == ("done", steps(4, 8))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("%F/07-00-59", "%F/23-10-00"),
        ("run_%m%d_070059", "run_%m%d_231000"),
        ("%s.25", "%s.75"),
        ("run7-job7", "run7-job12"),
    ],
)
def test_a_directory_may_be_named_by_the_time_or_by_slurms_id(job, before, after):
    job.run({"step 2": "SIGTERM"}, out=time.strftime(before))
    job.settings["job"] = "12"
    assert job.run(out=time.strftime(after)).story == ("done", steps(3, 8))


@pytest.mark.parametrize(
    ("plan", "what"),
    [({"out": "other"}, "another directory"), ({"options": {"learning_rate": 1}}, "other hyper")],
)
def test_a_training_that_does_not_fit_the_save_is_refused(job, plan, what):
    job.run({"step 2": "SIGTERM"}, ranks=2)
    refused = job.run(ranks=2, **plan)
    assert (refused.story, what in refused.refusal) == (("refused", []), True)
    (job.out / "checkpoint-2").rename(job.out / "old")
    assert job.run(**plan).story == ("done", steps(1, 8))


def test_its_owner_may_change_a_hyperparameter(job):
    """The first attempt with the change saves nothing, so the next loads the old values again."""
    job.run({"step 2": "SIGTERM"})
    job.settings["edition"] = "resubmitted"
    options = {"learning_rate": 0.8, "weight_decay": 0.25}
    job.run({"step 3": "SIGKILL"}, options=options)
    job.run({"step 4": "SIGTERM"}, options=options)
    assert job.run(options=options).story == ("done", steps(5, 8))
    torch = pytest.importorskip("torch")
    group = torch.load(job.out / "checkpoint-6/optimizer.pt")["param_groups"][0]
    assert (group["lr"], group["weight_decay"]) == (pytest.approx(0.8 * 2 / 8), 0.25)


def test_weights_alone_are_not_written_over(job):
    plan = {"options": {"save_only_model": True}}
    job.run({"step 5": "SIGKILL"}, **plan)
    refused = job.run(**plan)
    assert (refused.story, "has only weights" in refused.refusal) == (("refused", []), True)


def test_a_signal_that_is_not_the_jobs_stop_is_still_fatal(job):
    assert job.run({"step 2": "SIGTERM alone"}).ending == "stopped"
    assert not job.stop_file.exists()
    assert job.run({"final": "SIGTERM alone"}).codes in ([-15], [143])


def test_a_long_step_is_saved_after_the_shims_word_though_there_is_no_stop_file(several):
    def announce():
        wait_for((several.directory / "waiting").exists, "the step")
        several.listener.announce_stop()
        (several.directory / "waiting").unlink()

    threading.Thread(target=announce, daemon=True).start()
    stopped = several.run(slow=2)
    assert (stopped.ending, stopped.counts.latest.saved) == ("stopped", 2)


def test_only_the_commands_own_program_marks_the_job_done(job):
    job.settings["programs"] = []
    assert job.run({"step 8": "SIGTERM"}).story == ("unmarked", steps(1, 8))
    assert job.run().journal[-1] == "handlers"


@pytest.mark.parametrize(
    "trainings",
    [
        [{}, {}, {}],
        [{"seed": 1}, {"seed": 2}, {"seed": 3}],
        [{"fold": 0}, {"fold": 1}, {"fold": 2}],
        [{"fold": fold, "own": True} for fold in range(3)],
        [{"options": {"output_dir": f"2023-0{month}-01"}} for month in (1, 2, 3)],
        [{"seed": seed, "options": {"save_total_limit": 1}} for seed in (1, 2, 3)],
        [{"options": {"learning_rate": rate}} for rate in (0.1, 0.2, 0.3)],
    ],
    ids=["same", "seeds", "folds", "own-dataset", "dated", "rotating", "rates"],
)
def test_each_of_several_trainings_resumes_only_its_own_weights(several, trainings):
    plain = several.without_dunscaith()
    plain.run(trainings=trainings)
    expected = json.loads(plain.weights()[0])
    assert several.run({"step 101": "SIGTERM"}, trainings=trainings).steps == [1, 2, 3, 4, 101]
    assert several.run({"step 103": "SIGTERM"}, trainings=trainings).steps == [102, 103]
    if trainings[0] != trainings[1]:  # or nothing would show that the script has skipped one
        del expected["0"]
    skip = [] if "0" in expected else [0]
    assert several.run(trainings=trainings, skip=skip).steps == [104, *steps(201, 204)]
    assert json.loads(several.weights()[0]) == expected


def test_a_stop_runs_no_finally(several):
    assert several.run({"step 2": "SIGTERM"}).journal == ["step 1", "step 2"]


def test_the_data_may_be_shuffled_anew_but_may_not_be_other_data(several):
    several.run({"step 1": "SIGTERM"}, shuffles=True)
    assert several.run({"step 2": "SIGTERM"}, shuffles=True).steps == [2]
    refused = several.run(trainings=[{"fold": 1}])
    assert (refused.journal, "with other data" in refused.refusal) == ([], True)


def test_a_training_does_not_load_the_best_model_of_another_in_its_directory(several):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    plan = {"trainings": [{"fold": fold, "options": options} for fold in (0, 1)]}
    several.run({"step 103": "SIGTERM"}, **plan)
    assert several.run(**plan).story == ("done", [104])
    (plain := several.without_dunscaith()).run(**plan)
    assert several.weights() == plain.weights()


def test_a_search_with_new_values_in_each_attempt_starts_each_trial_afresh(several):
    def trials(*rates):
        return [{"options": {"learning_rate": rate}} for rate in rates]

    several.run({"step 101": "SIGTERM"}, trainings=trials(0.1, 0.2))
    assert several.run(trainings=trials(0.3, 0.4)).steps == [*steps(1, 4), *steps(101, 104)]


def test_a_script_with_its_own_handler_keeps_it_and_is_resumed(several):
    stopped = several.run({"step 3": "SIGTERM"}, handler=True)
    assert stopped.story == ("unmarked", steps(1, 3))
    assert "its own handler" in stopped.counts.notes[0]
    assert several.run(handler=True).steps == [4]


def test_a_script_that_stops_by_its_own_clock_is_not_done(several):
    assert several.run(clock=3).story == ("unmarked", steps(1, 3))
    assert several.run().story == ("done", [4])


def test_a_script_with_the_callback_needs_no_install_and_keeps_its_way(server, tmp_path):
    job = UneditedJob(server, OWN_SCRIPTS / "edited.py", tmp_path)
    stopped = job.run({"step 4": "SIGTERM"})
    assert (stopped.codes, stopped.steps, stopped.counts.latest.saved) == ([0], steps(1, 4), 4)
    assert job.run().story == ("done", steps(5, 8))


def test_the_oldest_version(tmp_path):
    with hooked(tmp_path, *edited.MODULES, older="transformers-4.46") as server:
        job = UneditedJob(server, "with_trainer.py", tmp_path / "even")
        check_that_stops_change_nothing(job, ["step 5"])
        job = UneditedJob(server, "with_trainer.py", tmp_path / "uneven")
        plan = {"options": {"gradient_accumulation_steps": 3}}
        assert job.run({"step 5": "SIGTERM"}, **plan).ending == "stopped"
        assert "divides an epoch's 10 batches" in job.run(**plan).refusal


def test_they_stand_aside_for_a_version_that_they_do_not_know(tmp_path):
    with hooked(tmp_path, "torch._dynamo", older="transformers-4.45") as server:
        attempt = UneditedJob(server, "with_trainer.py", tmp_path / "job").run()
    assert (attempt.story, attempt.counts.latest.last) == (("unmarked", steps(1, 8)), 8)
    assert "stand aside for Trainer: they know transformers from 4.46" in attempt.counts.notes[0]


def test_they_stand_aside_after_an_error_of_their_own(job):
    job.settings["ledger"] = "/absent"
    attempt = job.run(ranks=2)
    assert attempt.story == ("unmarked", steps(1, 8))
    assert "an error of theirs: FileNotFoundError" in attempt.counts.notes[0]
