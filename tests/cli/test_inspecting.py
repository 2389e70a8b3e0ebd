"""list, report, doctor and prune, on records that no scheduler made."""

import json
import os
import pty
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dunscaith.cli.text import width
from dunscaith.control.prune import prune
from dunscaith.errors import DunscaithError
from dunscaith.records import events as e
from dunscaith.records.disk import Disk
from dunscaith.records.root import Root
from dunscaith.submitting.create import reopen
from tests.records.making import lived

SUCCESS = (10, 3590, None, "succeeded")
HOSTILE = '<script>x</script>"\\\n\x1b[2J訓練訓練訓練訓練訓練訓練'


def ago(days):
    return datetime.now(UTC) - timedelta(days=days)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def jobs(root):
    recovered = (60, 1800, "preempted", "pending"), (300, 1800, "node-lost", "pending"), SUCCESS
    return {
        "escalated": lived(root, (0, 5, "node-lost", "escalated"), start=ago(9), name=HOSTILE),
        "running": lived(root, (0, 0, None, None), start=ago(8), name="fit-b"),
        "recovered": lived(root, *recovered, start=ago(5), name="fit-a", nodes=2, gpusPerNode=4),
        "failed": lived(root, (0, 5, "non-zero-exit", "failed"), start=ago(1), name="eval"),
    }


def listed(run, jobs, *flags):
    names = {record.id: name for name, record in jobs.items()}
    return [names[row["id"]] for row in json.loads(run("list", "--json", *flags).stdout)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "escalated running failed recovered"),
        ("--state failed --state running", "running failed"),
        ("--name fit-*", "running recovered"),
        ("--cause node-lost", "escalated"),
        ("--since 6d", "failed recovered"),
        ("--older-than 48h --name fit-a", "recovered"),
    ],
)
def test_list_puts_attention_first_and_filters(run, jobs, flags, expected):
    assert listed(run, jobs, *flags.split()) == expected.split()


@pytest.mark.parametrize("cache", ["absent", "damaged", "stale"])
def test_the_summary_is_only_a_cache(run, jobs, cache):
    record = jobs["escalated"]
    old = record.paths.summary.read_text()
    record.commit(e.Cancelled())
    expected = run("list", "--json", "--state", "cancelled").stdout
    record.paths.summary.unlink()
    if cache != "absent":
        record.paths.summary.write_text(old if cache == "stale" else old[:20])
    assert record.id in expected
    assert run("list", "--json", "--state", "cancelled").stdout == expected


@pytest.mark.parametrize("command", ["list", "report", "list --root root --root other"])
def test_a_table_fits_80_columns_and_is_plain_in_a_pipe(run, jobs, tmp_path, command):
    lived(tmp_path / "other", SUCCESS, start=ago(400), name="訓" * 40)
    lines = run(*command.split()).stdout.splitlines()
    assert len(lines) > len(jobs)
    assert all(line.isprintable() and width(line) <= 80 for line in lines)


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_watch_redraws_a_terminal_in_colour_unless_told_not_to(
    jobs, environment, no_color, coloured
):
    ours, theirs = pty.openpty()
    argv = [sys.executable, "-m", "dunscaith", "list", "--watch", "--every", "2s"]
    with subprocess.Popen(argv, stdout=theirs, env=environment | {"NO_COLOR": no_color}) as process:
        os.close(theirs)
        screen = b""
        while screen.count(b"Ctrl-C") < 2:
            screen += os.read(ours, 4096)
        process.kill()
    os.close(ours)
    assert (b"\x1b[31mescalated" in screen) == coloured
    assert screen.count(b"\x1b[2J") == 2


def test_a_root_that_cannot_be_read_stops_no_other(run, jobs):
    answer = run("list", "--root", "absent", "--root", "root")
    assert (answer.returncode, len(answer.stdout.splitlines())) == (1, 1 + len(jobs))
    assert "absent is not a record root" in answer.stderr
    assert run("status", "eval", "--root", "absent", "--root", "root").returncode == 2


def test_the_report_accounts_for_all_of_the_wall_time(run, jobs):
    [job] = json.loads(run("report", "fit-a", "--json").stdout)["jobs"]
    assert job["lostSeconds"] == {"preempted": 300, "queued": 60, "node-lost": 10}
    assert (job["runningSeconds"], job["wallSeconds"]) == (7190, 7560)
    assert job["gpuHours"] == pytest.approx(8 * 7190 / 3600, abs=0.001)
    assert (job["failures"], job["secondsBetweenFailures"]) == (2, 3595)
    whole = json.loads(run("report", "--json").stdout)
    assert whole["nodes"] == [{"node": "n2", "broken": 2, "failedFirst": 0, "jobs": 2}]
    assert whole["total"]["failures"] == 4
    assert "upper bound" in run("report").stdout


def test_prometheus_reads_the_metrics(run, jobs):
    families = text_string_to_metric_families(run("report", "--prometheus").stdout)
    samples = [sample for family in families for sample in family.samples]
    [lost] = [s for s in samples if s.labels == {"cause": "preempted"}]
    assert (lost.name, lost.value) == ("dunscaith_lost_seconds", 300)
    names = {sample.labels["name"][:21] for sample in samples if "name" in sample.labels}
    assert names == {"fit-b", '<script>x</script>"\\\\'}


def test_the_page_has_a_bar_for_each_attempt_and_users_text_stays_text(run, jobs, tmp_path):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

    tags = []
    run("report", "--html", "page.html")
    Page().feed((tmp_path / "page.html").read_text())
    assert not {tag for tag, _ in tags} & {"script", "b", "link", "img"}
    bars = [attributes for _, attributes in tags if "title" in attributes]
    assert len(bars) == 6
    assert "Attempt 1, 30m00s: preempted: <b>why</b>" in [bar["title"] for bar in bars]
    assert len({bar["style"].partition("background")[2] for bar in bars}) == 4


def test_the_doctor_names_each_fault_and_its_remedy(run, jobs, root):
    jobs["failed"].paths.event(2).write_text("")
    marker = root / "active" / f"{jobs['running'].id}.1"
    marker.unlink()
    answer = run("doctor", "--json")
    failed = [check for check in json.loads(answer.stdout) if check["verdict"] == "failed"]
    assert answer.returncode == 1
    assert [check["name"] for check in failed] == ["scheduler", "records", "records"]
    assert failed[2]["remedy"] == f"run touch {marker}"
    (root.parent / "dunscaith").mkdir()
    (root.parent / "dunscaith/config.yaml").write_text("rooot: /")
    assert "rooot" in run("doctor", XDG_CONFIG_HOME=str(root.parent)).stdout


def test_prune_removes_only_what_finished_long_ago(run, jobs, root):
    old = [jobs["recovered"].id, jobs["escalated"].id]
    assert run("prune", "--older-than", "2d", "--dry-run").stdout.split() == old
    assert run("prune", "--older-than", "2d").stdout.split() == old
    assert listed(run, jobs) == ["running", "failed"]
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


def test_damage_that_a_pass_has_met_is_listed_first_and_is_a_metric(run, jobs):
    jobs["running"].paths.event(2).write_text("junk")
    run("reconcile")
    assert listed(run, jobs)[0] == "running"
    assert listed(run, jobs, "--state", "damaged") == ["running"]
    answer = run("report", "--prometheus")
    assert (answer.returncode, "dunscaith_unreadable 1\n" in answer.stdout) == (0, True)
