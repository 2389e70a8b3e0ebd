"""`prune`, on records that no scheduler made."""

import json
from datetime import timedelta

import pytest

from dunscaith.control.prune import prune
from dunscaith.errors import DunscaithError
from dunscaith.records import events as e
from dunscaith.records.disk import Disk
from dunscaith.records.root import Root
from dunscaith.submitting.create import reopen
from tests.records.making import SUCCESS, ago, lived


def test_prune_removes_only_what_finished_long_ago(run, jobs, listed, root):
    old = [jobs["recovered"].id, jobs["escalated"].id]
    assert run("prune", "--older-than", "2d", "--dry-run").stdout.split() == old
    assert run("prune", "--older-than", "2d").stdout.split() == old
    assert listed() == ["failed", "running"]
    assert [path for path in root.glob("**/*") if old[0] in str(path) or old[1] in str(path)] == []


def test_prune_keeps_a_keys_holder_so_that_it_does_not_run_again(run, root):
    holder = lived(root, SUCCESS, start=ago(9), key="once")
    assert "hold a key" in run("prune", "--older-than", "1d").stderr
    assert run("prune", "--older-than", "1d", "--with-keys").stdout == f"{holder.id}\n"


@pytest.mark.parametrize("step", ["link", "make_directory", "rename", "remove_tree"])
def test_a_prune_that_is_interrupted_leaves_a_whole_job_or_none(run, root, step):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    record, disk = lived(root, SUCCESS, start=ago(9)), Disk()
    acting = Root(root, "test", disk).open_to_act()
    setattr(disk, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(prune(acting, timedelta(days=1), with_keys=False, dry_run=False))
    assert [row["state"] for row in json.loads(run("list", "--json").stdout)] in ([], ["succeeded"])
    run("prune", "--older-than", "1d")
    assert [path for path in root.glob("**/*") if record.id in str(path)] == []


def test_a_race_between_prune_and_resubmit_loses_no_unfinished_job(root):
    class Racing(Disk):
        def link(self, source, target):
            reopen(other, other.record(reopened.id), {})
            super().link(source, target)

    reopened, other = lived(root, SUCCESS, start=ago(9)), Root(root, "test").open_to_act()
    assert list(prune(Root(root, "test", Racing()).open_to_act(), timedelta(), False, False)) == []
    assert reopened.refresh().state == "pending"
    pruned = lived(root, SUCCESS)
    pruned.commit(e.Pruned())
    with pytest.raises(DunscaithError, match="being pruned"):
        reopen(other, pruned, {})


def test_prune_keeps_outputs_that_no_bucket_has(run, root):
    mounts = {"runtime": "apptainer", "program": "apptainer", "gpuFlag": "", "outputs": "/out"}
    empty, full = (lived(root, SUCCESS, start=ago(9), containers=mounts) for _ in range(2))
    (full.paths.outputs / "model.pt").touch()
    assert run("prune", "--older-than", "1d").stdout.split() == [empty.id]
    assert run("prune", full.id, "--with-outputs").stdout.split() == [full.id]
