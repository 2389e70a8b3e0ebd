"""The real Trainer under DeepSpeed, on the CPU, with no callback and no resume."""

import sys

import pytest

from tests.callbacks import test_transformers as edited
from tests.callbacks.running import check_that_stops_change_nothing, steps
from tests.hooks.unedited import UneditedJob, hooked

pytestmark = pytest.mark.extras

# A scheduler of DeepSpeed's own, which keeps its rates out of the checkpoint.
AUTO = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
DECAY = {"type": "WarmupDecayLR", "params": dict.fromkeys(AUTO, "auto")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with hooked(tmp_path_factory.mktemp("hooks"), *edited.MODULES, python=sys.executable) as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return UneditedJob(server, "with_trainer.py", tmp_path)


def under(stage, scheduler=None, **options):
    config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    config |= {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    if scheduler:
        config["scheduler"], options["warmup_steps"] = scheduler, 2
    # `use_cpu` would turn DeepSpeed off.
    return {"ranks": 2, "options": {"deepspeed": config, "use_cpu": False, **options}}


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_stops_change_nothing_in_the_result(job, stage):
    check_that_stops_change_nothing(job, ["step 2", "step 5"], **under(stage))


@pytest.mark.parametrize(("stage", "scheduler"), [(0, None), (2, None), (3, None), (2, DECAY)])
def test_a_changed_rate_is_used_at_the_same_point_of_its_schedule(job, stage, scheduler):
    job.run({"step 2": "SIGTERM"}, **under(stage, scheduler))
    job.settings["edition"] = "resubmitted"
    changed = under(stage, scheduler, learning_rate=0.8, weight_decay=0.25) | {"notes_rates": True}
    stopped, last = job.run({"step 4": "SIGTERM"}, **changed), job.run(**changed)
    assert (stopped.story, last.story) == (("stopped", steps(3, 4)), ("done", steps(5, 8)))
    used = stopped.rates + last.rates
    unbroken = job.without_dunscaith().run(**changed).rates
    assert len(used) >= 6
    assert used == unbroken[-len(used) :]
