"""Whatever is wrong with one job, the others are served."""

import json
import os
import shutil
from pathlib import Path

from tests.cluster.handle import PYTHON
from tests.cluster.outages import give_time_for
from tests.cluster.researcher import story, trainer


def listed_states(me):
    rows = json.loads(me.run("list", "--json", timeout=60).stdout)
    return {row["id"]: row["state"] for row in rows}


def test_stray_and_damaged_files_among_the_end_reports_are_ignored(me, cluster):
    littered = me.submit(trainer("train"), procsPerNode=3)
    littered.await_training()
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    newer = me.submit(trainer("done"))
    cluster.run("scancel", newer.slurm_id)

    paths = littered.record.paths.attempt(1)
    (paths.ends / "task-1.json~").write_text("{}")
    newer.reconcile_until(lambda state: state.finished)
    paths.task_report(0).touch()
    paths.task_report(1).mkdir()
    os.mkfifo(paths.task_report(2))
    os.mkfifo(paths.supervisor_report)
    me.run("reconcile", timeout=60)
    assert littered.status()["state"] == "running"

    me.tell("finish")
    assert story(littered.await_end()) == ["succeeded", "none"]
    assert listed_states(me) == {littered.id: "succeeded", newer.id: "cancelled"}
    me.run("report", timeout=60)


def test_a_pass_reaches_slurm_though_the_newest_jobs_path_has_lost_it(me, cluster, home):
    (module := home / "slurm-module").mkdir()
    for tool in ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
        (module / tool).symlink_to(f"/usr/bin/{tool}")
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    older = me.submit(trainer("done"))
    newest = me.submit(trainer("done"), shell={"PATH": f"{module}:{Path(PYTHON).parent}"})
    shutil.rmtree(module)
    cluster.run("scancel", older.slurm_id)

    give_time_for(lambda: me.run("reconcile", check=False) and older.state.finished, 90)
    answer = me.run("reconcile", check=False)
    assert older.state.state == "cancelled", answer.stderr
    assert listed_states(me) == {older.id: "cancelled", newest.id: "pending"}
