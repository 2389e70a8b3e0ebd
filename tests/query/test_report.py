"""`report`, on records that no scheduler made."""

import json
import re
from datetime import timedelta
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dunscaith.policy.training import Counts, Training
from dunscaith.records import events as e
from dunscaith.records.training import write_counts
from tests.records.making import ago, lived

SPLIT = {"unseen": 7190, "queue": 370}


def test_the_report_accounts_for_all_of_the_wall_time(run, jobs):
    [job] = json.loads(run("report", "fit-a", "--json").stdout)["jobs"]
    assert job["lostSeconds"] == {"preempted": 300, "queued": 60, "node-lost": 10}
    assert (job["runningSeconds"], job["wallSeconds"]) == (7190, 7560)
    assert job["gpuHours"] == pytest.approx(8 * 7190 / 3600, abs=0.001)
    assert (job["failures"], job["secondsBetweenFailures"]) == (2, 3595)
    whole = json.loads(run("report", "--json").stdout)
    assert whole["nodes"] == [{"node": "n2", "broken": 2, "failedFirst": 0, "jobs": 2}]
    assert whole["total"]["failures"] == 4
    assert job["splitSeconds"] == dict.fromkeys(job["splitSeconds"], 0) | SPLIT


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
    assert not {tag for tag, _ in tags} & {"script", "link", "img"}
    assert "<b>why" not in (tmp_path / "page.html").read_text()
    bars = [attributes for _, attributes in tags if "title" in attributes]
    assert len(bars) == 6
    assert "Attempt 1, 30m00s: preempted: <b>why</b>" in [bar["title"] for bar in bars]
    assert len({bar["style"].partition("background")[2] for bar in bars}) == 4


@pytest.mark.parametrize("by_rule", [True, False], ids=["a rule's", "the owner's"])
def test_a_hold_is_charged_to_itself_and_the_wait_after_it_to_the_cause(run, root, by_rule):
    start = ago(1)
    record = lived(root, (60, 100, "preempted", "held" if by_rule else "pending"), start=start)
    events = {160: e.HoldAsked()} if not by_rule else {}
    for seconds, event in (events | {1160: e.ReleaseAsked(), 1190: e.Cancelled()}).items():
        record.now = lambda seconds=seconds: start + timedelta(seconds=seconds)
        record.commit(event)
    [job] = json.loads(run("report", "--json").stdout)["jobs"]
    assert job["lostSeconds"] == {"held": 1000, "queued": 60, "preempted": 30}


def test_the_page_draws_the_steps_and_marks_the_lost_ones(run, root):
    start = ago(1)
    record = lived(root, (0, 100, "node-lost", "pending"), (0, 100, None, "succeeded"), start=start)
    for attempt, first, last in ((1, 0, 81), (2, 41, 100)):
        at = [start + timedelta(seconds=100 * attempt - s) for s in (100, 0)]
        times = {"first_at": at[0], "last_at": at[1], "active_at": at[1]}
        steps = Training(id="a", name="a", rank=0, phase="step", first=first, last=last, **times)
        record.paths.attempt(attempt).directory.mkdir(parents=True)
        write_counts(record, attempt, Counts(trainings=[steps]), is_final=True)
    page = run("report", "--html", "-").stdout
    assert re.findall(
        r'<line class="(\w+)" x1="(\d+).*?y1="(\d+).*?x2="(\d+).*?y2="(\d+)', page
    ) == [
        ("kept", "0", "99", "25", "59"),
        ("redone", "25", "59", "50", "19"),
        ("kept", "50", "58", "100", "0"),
    ]
    assert "40 redone" in page


def test_no_node_is_ranked_for_the_users_own_bugs(bench):
    for name in "abc":
        bench.crash(bench.submit(name=name), "KeyError: 'lr'\n")
    assert "Nodes that fail most" not in bench.command("report").stdout
    bench.end(bench.submit(name="d"), "failed", bad_nodes=["n2"])
    assert re.search(r"Nodes that fail most.*\nn2 +1\n$", bench.command("report").stdout)
    assert "<td>n1" not in bench.command("report", "--html", "-").stdout
    nodes = json.loads(bench.command("report", "--json").stdout)["nodes"]
    assert [(each["node"], each["failedFirst"]) for each in nodes] == [("n2", 0), ("n1", 3)]
