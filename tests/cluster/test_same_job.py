"""Each attempt's variables describe the whole job, and tell Trainer the truth about its GPUs."""

import json

import pytest

from tests.cluster.handle import PYTHON
from tests.cluster.researcher import rule, story, trainer

# What Trainer makes of its task's variables. With use_cpu it reads LOCAL_RANK as it does on a GPU.
TRAINER = """
import json, os, transformers
arguments = transformers.TrainingArguments("out", report_to=[], use_cpu=True)
found = [arguments.parallel_mode.value, arguments.process_index, arguments.world_size]
print("found", json.dumps([os.environ.get("LOCAL_RANK"), *found]))
"""


def test_slurms_variables_name_the_job_and_count_its_attempts(me, home):
    rules = rule("non-zero-exit", "restart", 1), rule("launch-failed", "resubmit", 1)
    launch = {"setup": ["[ $DISPATCH_ATTEMPT != 2 ]"], "prepareJob": ["echo $SLURM_JOB_NAME >name"]}
    job = me.submit(trainer("crash:3", "done", "done"), *rules, name="llama", launch=launch)
    assert story(job.await_end())[1:] == ["non-zero-exit restart", "launch-failed resubmit", "none"]
    names = ("SLURM_JOB_NAME", "SLURM_RESTART_COUNT", "SLURM_SUBMIT_HOST", "SLURM_SUBMIT_DIR")
    seen = [[*map(job.marks(attempt, "started")[0]["env"].get, names)] for attempt in (1, 3)]
    assert seen == [["llama", "0", "login", str(home)], ["llama", "2", "login", str(home)]]
    assert (home / "name").read_text() == "llama\n"


@pytest.mark.native
def test_a_lone_task_with_several_gpus_is_no_rank_to_trainer(me):
    job = me.submit([PYTHON, "-c", TRAINER], gpusPerNode=2, slurm={"memory": "2G"})
    assert job.await_end(300)["state"] == "succeeded"
    found = json.loads(job.run("logs").stdout.partition("found ")[2])
    assert found == [None, "not_parallel", 0, 1]


def test_tasks_on_several_nodes_keep_their_local_rank(me):
    job = me.submit(["sh", "-c", "echo $RANK $LOCAL_RANK $WORLD_SIZE"], nodes=2, gpusPerNode=2)
    assert job.await_end()["state"] == "succeeded"
    assert job.run("logs").stdout == "0 0 2\n1 0 2\n"
