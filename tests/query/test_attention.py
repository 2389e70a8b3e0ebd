"""`list` and the page show what needs a person, until that person has dealt with it."""

import json
import re

import pytest

import dunscaith

TRACEBACK = 'Traceback (most recent call last):\n  File "fit.py"\nKeyError: <lr>\nclosing down\n'


def marked(bench):
    rows = json.loads(bench.command("list", "--json").stdout)
    return {row["id"]: row["problem"] for row in rows if row["attention"]}


@pytest.fixture
def failed(bench):
    bench.crash(job := bench.submit(), TRACEBACK)
    bench.reconcile_related(job)
    return job


def test_a_failure_comes_first_with_its_error(bench, failed):
    bench.end(bench.submit(name="later"))
    _, row, error, other = bench.command("list").stdout.splitlines()
    assert (row[:28], error, other[0]) == (f"! {failed}", "    KeyError: <lr>", " ")


@pytest.mark.parametrize(
    "deal",
    [
        lambda bench, job: bench.command("cancel", job),
        lambda bench, job: bench.command("cancel", "--state", "failed"),
        lambda bench, job: bench.command("resubmit", job),
        lambda bench, job: bench.command("prune", job),
        lambda bench, job: bench.submit(),
    ],
    ids=["cancel", "cancel all", "resubmit", "prune", "submit afresh"],
)
def test_the_mark_goes_when_it_is_dealt_with(bench, failed, deal):
    deal(bench, failed)
    bench.command("reconcile")
    assert marked(bench) == {}


def test_neither_a_pass_nor_other_work_of_its_name_takes_the_mark_off(bench):
    first, twin = bench.submit(), bench.submit()
    bench.crash(first, TRACEBACK)
    bench.end(twin)
    bench.reconcile_related(first)
    bench.submit(command=["other"])
    bench.submit(env={"SEED": "2"})
    bench.command("cancel", "--name", "job")
    bench.command("reconcile")
    assert marked(bench) == {first: "KeyError: <lr>"}


def test_a_second_failure_is_marked_again(bench, failed):
    dunscaith.cancel(failed)
    dunscaith.resubmit(failed)
    bench.crash(failed, "no such file\n")
    assert marked(bench) == {failed: "no such file"}


def test_a_sweep_is_marked_from_its_first_failure_until_it_is_cancelled(bench):
    sweep = bench.submit("ab")
    bench.crash(bench.members(sweep)[0], TRACEBACK)
    assert marked(bench) == {sweep: "member 0: KeyError: <lr>"}
    bench.run(sweep, "succeeded")
    assert [*marked(bench)] == [sweep]
    dunscaith.cancel(sweep)
    assert marked(bench) == {}


def test_the_page_opens_with_it_and_links_its_log(bench, failed):
    bench.run(bench.submit("a", name="fine"), "succeeded")
    bench.run(bench.submit("a", name="broken"), "failed")
    top, _, rest = bench.command("report", "--html", "-").stdout.partition("<h2>")
    assert "<h1>2 of 3 jobs need you</h1>" in top
    assert "<pre>KeyError: &lt;lr&gt;</pre>" in top
    [log] = re.findall('href="file://(.*?)"', top)
    assert (bench.home / log).read_text() == TRACEBACK
    sweeps = re.findall(r"<details( open)?>\n<summary><b>Sweep <bdi>(\w+)", rest)
    assert sorted(sweeps) == [("", "fine"), (" open", "broken")]


def test_status_takes_several_jobs_and_one_mistake_stops_no_other(bench, failed):
    other = bench.submit(name="other")
    answer = bench.command("status", failed, "absent", "other", "--json")
    assert [each["id"] for each in json.loads(answer.stdout)] == [failed, other]
    assert (answer.returncode, 'no job "absent"' in answer.stderr) == (2, True)
    text = bench.command("status", failed, "other").stdout
    assert re.findall(r"(?m)^[0-9A-Z]{26}", text) == [failed, other]


def test_logs_prints_every_attempt(bench, failed):
    dunscaith.resubmit(failed)
    bench.crash(failed, "second\n")
    answer = bench.command("logs", failed, "--attempt", "all")
    assert answer.stdout == f"{TRACEBACK}second\n" == dunscaith.logs(failed, attempt="all")
    assert answer.stderr == "--- attempt 1 ---\n--- attempt 2 ---\n"
    lines = bench.command("logs", failed, "--attempt=all", "--tail=1", "--json").stdout.splitlines()
    last = [(each["attempt"], each["text"]) for each in map(json.loads, lines)]
    assert last == [(1, "closing down"), (2, "second")]
