"""A survivor saves an unedited Lightning fit, which takes two epochs of 4 steps."""

import pytest

from tests.callbacks.running import steps
from tests.callbacks.test_lightning import BY_STEPS, EXACT
from tests.hooks.unedited import UneditedJob, hooked

TWO = {"ranks": 2, "shares": 2, "options": {"use_distributed_sampler": True}}
NO_VALIDATION = {"options": {"limit_val_batches": 0}, "keeper": {"every_n_epochs": 2}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with hooked(tmp_path_factory.mktemp("hooks"), "lightning.pytorch", "torch._dynamo") as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return UneditedJob(server, "with_lightning.py", tmp_path)


def check_that_it_ends_as_if_unbroken(job, first, **plan):
    resumed, plain = job.run(**plan), job.without_dunscaith()
    assert resumed.story == ("done", plain.run(**plan).steps[first - 1 :])
    assert job.weights() == plain.weights()
    return resumed


@pytest.mark.parametrize(
    ("moment", "event", "saved", "plan"),
    [
        ("step 3", "kill on rank 1", 2, TWO),
        ("step 8", "kill on rank 0", 7, TWO),
        ("step 5", "kill on rank 0", 4, TWO),
        ("evaluation 4", "kill on rank 0", 4, TWO),
        ("save 6", "kill on rank 0", 6, TWO),
        ("step 8", "crash", 7, {"resume": "last"}),
        ("step 3", "crash", 2, {"keeper": None, "options": {"logger": True}}),
        ("epoch 4", "crash", 4, {"options": BY_STEPS, "plateau": True}),
        ("step 5", "crash", 4, {"options": BY_STEPS, "plateau": True}),
        ("step 5", "crash", 4, NO_VALIDATION),
        ("step 3", "crash", 2, {"options": {"accumulate_grad_batches": 2, "max_epochs": 3}}),
        ("step 6", "crash", 5, EXACT["stream"][1]),
        ("step 3", "crash", 2, EXACT["generator"][1]),
    ],
    ids=str,
)
def test_a_fault_loses_no_whole_step(job, moment, event, saved, plan):
    broken = job.run({moment: event}, **plan)
    assert broken.log.count(f"rescued step {saved} ") == 1
    check_that_it_ends_as_if_unbroken(job, saved + 1, **plan)


def test_a_thread_saves_while_the_fit_waits_and_leaves_the_periodic_save(job):
    with job.hanging({"step 6": "hang on rank 0"}, **TWO):
        before = {path: path.read_bytes() for path in job.out.iterdir()}
        assert job.rescue()
        assert before == {path: path.read_bytes() for path in before} != {}
    check_that_it_ends_as_if_unbroken(job, 6, **TWO)


def test_a_periodic_save_replaces_the_rescue(job):
    job.run({"step 3": "crash"})
    job.run({"step 5": "SIGKILL"})
    assert sorted(path.name for path in job.out.iterdir()) == ["epoch=0-step=3.ckpt", "last.ckpt"]


def test_sharded_state_is_not_rescued_but_saved_by_the_clock(job):
    plan = {"ranks": 2, "sharded": True}
    assert "rescued" not in job.run({"step 3": "crash on rank 1"}, **plan).log
    job.settings["save_every"] = 1e-6
    assert job.run({"step 6": "SIGKILL"}, **plan).steps == steps(1, 6)
    assert len(list(job.out.glob(".spare*"))) == 1
    check_that_it_ends_as_if_unbroken(job, 6, **plan)


def test_a_lazy_model_trains(job):
    assert job.run(lazy=True).story == ("done", steps(1, 8))


def test_all_ranks_give_rescues_up_where_they_would_slow_training(job):
    options = {"max_epochs": 10, "enable_checkpointing": False}
    attempt = job.run(ranks=2, slow_state=True, keeper=None, options=options)
    assert attempt.story == ("done", steps(1, 40))
    assert "takes too long" in attempt.counts.notes[0]
    assert attempt.journal.count("state") < 40


@pytest.mark.parametrize(
    ("moment", "event", "save_every", "first"),
    [("batch 7", "crash", 0, 4), ("batch 6", "crash", 0, 3), ("batch 8", "SIGKILL", 1e-6, 4)],
)
def test_a_save_has_all_of_a_steps_hooks_and_no_half_step(job, moment, event, save_every, first):
    job.settings["save_every"], plan = save_every, {"by_hand": True, "keeper": {"save_top_k": 1}}
    job.run({moment: event}, **plan)
    check_that_it_ends_as_if_unbroken(job, first, **plan)


def test_a_rank_may_skip_a_step_of_its_own(job):
    plan = {"by_hand": True, "skips": 1, "keeper": None, "options": {"enable_checkpointing": False}}
    assert job.run(ranks=2, **plan).ending == "done"
