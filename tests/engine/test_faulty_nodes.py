"""The root's list of faulty nodes, on a scheduler in memory."""

import json

import pytest

import dunscaith
from dunscaith.adapter import DryRun, Phase, Rebuff, SubmitError
from dunscaith.engine.context import Caller
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import SchedulerError
from dunscaith.node.failure import read_failure
from dunscaith.policy.evidence import SupervisorReport
from dunscaith.records import events as e
from dunscaith.records.reports import write_report
from tests.cluster.researcher import rule
from tests.node.test_errors import BUG, BUSY, CASES, ECC

RESTART = {"rules": [rule("non-zero-exit", "restart", 5)]}


def make_pass(bench, job, **caller):
    [result] = reconcile(bench.host, [bench.record(job)], Caller(notify_timeout=0, **caller))
    assert result.error is None


def crash(bench, job, spares=(), **errors):
    """Run an attempt on these nodes, each of which fails with its text, or else is killed."""
    record, nodes, now = bench.record(job), tuple(errors), bench.host.root.now()
    attempt = record.state.attempt
    place = {"token": attempt.token, "handle": attempt.handle, "restarts": attempt.restarts}
    record.commit(e.Claimed(attempt=attempt.number, supervisor_node=nodes[0], nodes=nodes, **place))
    bench.scheduler.show(record, Phase.RUNNING, nodes=(*nodes, *spares), restarts=attempt.restarts)
    tasks = [
        {"task": n, "node": node, "outcome": "failed" if text else "killed"}
        | {"failure": read_failure(node, "", n, 1, now.isoformat(), "log", text) if text else None}
        for n, (node, text) in enumerate(errors.items())
    ]
    write_report(record, attempt.number, SupervisorReport(at=now, tasks=tasks, tasks_dead=True))
    make_pass(bench, job, witnessed=attempt.number)
    return bench.record(job).state.attempts[attempt.number - 1].end


def break_node(bench, node="n1", text=ECC):
    crash(bench, job := bench.submit(), **{node: text})
    return job


def listed(bench):
    checks = json.loads(bench.command("doctor", "--adapter=local", "--json").stdout)
    return [c["detail"].split()[0] for c in checks if c["name"] == "nodes" and c["remedy"]]


@pytest.mark.parametrize("action", ["restart", "requeue", "resubmit"])
def test_a_job_leaves_the_node_at_once_and_keeps_its_format(bench, action):
    job = bench.submit(rules=[rule("non-zero-exit", action)])
    end = crash(bench, job, n1=ECC)
    assert (end.decision.action, bench.request(job).exclude) == ("resubmit", ("n1",))
    assert end.ending.detail.endswith("uncorrectable ECC error, which is the node's fault")
    assert bench.record(job).format == 1


def test_with_a_spare_it_restarts(bench):
    job = bench.submit(resilience={"spareNodes": 1}, **RESTART)
    assert crash(bench, job, spares=["n2"], n1=ECC).decision.action == "restart"


def test_with_no_other_good_node_it_restarts_where_it_is(bench):
    break_node(bench, "n2")
    break_node(bench, "n3")
    assert crash(bench, bench.submit(**RESTART), n1=ECC).decision.action == "restart"


def test_a_bug_blames_no_node(bench):
    assert crash(bench, bench.submit(**RESTART), n1=BUG).decision.action == "restart"
    assert listed(bench) == []


def test_other_jobs_leave_it_out_and_say_why(bench):
    queued = bench.submit()
    culprit = break_node(bench)
    for job in (queued, bench.submit()):
        assert bench.request(job).exclude == ("n1",)
        assert f"Avoids:  n1, where job {culprit} met" in bench.command("status", job).stdout
    assert listed(bench) == ["n1"]


def test_the_list_is_one_clusters(bench):
    break_node(bench)
    directory = bench.host.root.paths.bad_nodes
    (directory / "test").rename(directory / "other")
    assert (bench.request(bench.submit()).exclude, listed(bench)) == ((), ["n1"])


@pytest.mark.parametrize("way", ["expiry", "clear", "clear all", "the others go down"])
def test_a_pending_job_gets_the_node_back(bench, way):
    break_node(bench)
    job = bench.submit()
    if way == "expiry":
        bench.advance(hours=25)
    elif way.startswith("clear"):
        cleared = bench.command("doctor", "--clear", "all" if "all" in way else "n1")
        assert (cleared.returncode, listed(bench)) == (0, [])
    else:
        bench.scheduler.answer(usable_nodes=["n1"])
    make_pass(bench, job)
    assert (bench.request(job).exclude, dunscaith.status(job).left_out) == ((), ())


def test_clearing_a_node_that_is_not_listed_is_an_error(bench):
    break_node(bench)
    assert (bench.command("doctor", "--clear", "n2").returncode, listed(bench)) == (2, ["n1"])


@pytest.mark.parametrize("obstacle", ["too few", "dry run", "sbatch", "sinfo", "damage"])
def test_the_list_never_keeps_a_job_from_starting(bench, obstacle):
    break_node(bench)
    scheduler, submit = bench.scheduler, bench.scheduler.submit

    def refuse(request):
        if request.exclude:
            raise SubmitError(Rebuff.REFUSED, "no")
        return submit(request)

    if obstacle == "dry run":
        scheduler.dry_run = lambda request: DryRun("no" if request.exclude else None)
    elif obstacle == "sbatch":
        scheduler.submit = refuse
    elif obstacle == "sinfo":
        scheduler.answer(usable_nodes=SchedulerError("no answer"))
    elif obstacle == "damage":
        [path] = bench.host.root.paths.faults("test").iterdir()
        path.write_bytes(b"\xff{")
    job = bench.submit(nodes=2 if obstacle == "too few" else 1, resilience={"spareNodes": 1})
    make_pass(bench, job)
    assert (bench.request(job).exclude, bench.request(job).spare_nodes) == ((), 1)


def test_a_job_leaves_its_node_even_if_the_list_cannot_be_written(bench):
    job = bench.submit(**RESTART)
    bench.host.root.paths.bad_nodes.touch()
    crash(bench, job, n1=ECC)
    assert (bench.request(job).exclude, listed(bench)) == (("n1",), [])


def test_an_error_that_follows_the_job_clears_the_node(bench):
    job = bench.submit(**RESTART)
    assert (crash(bench, job, n1=BUSY).decision.action, listed(bench)) == ("resubmit", ["n1"])
    end = crash(bench, job, n2=BUSY)
    assert (end.decision.note, end.decision.action, end.ending.bad_nodes) == ("", "restart", ())
    assert listed(bench) == []


def test_an_error_of_two_nodes_at_once_blames_neither(bench):
    end = crash(bench, bench.submit(nodes=2, **RESTART), n1=BUSY, n2=BUSY)
    assert (end.decision.action, listed(bench)) == ("restart", [])


@pytest.mark.parametrize(("text", "left"), [(BUSY, 0), (ECC, 3)])
def test_one_error_of_many_jobs_fills_the_list_only_if_no_program_can_cause_it(bench, text, left):
    for node in ("n1", "n2", "n3"):
        break_node(bench, node, text)
    assert len(listed(bench)) == left


def test_one_job_cannot_fill_the_list(bench):
    job = bench.submit(**RESTART)
    for node in ("n1", "n2", "n3"):
        crash(bench, job, **{node: ECC})
    assert listed(bench) == []


def test_a_job_avoids_an_end_of_a_bad_link_and_lists_neither(bench):
    job = bench.submit(nodes=2, rules=[rule("non-zero-exit", "resubmit")])
    crash(bench, job, n1=CASES["a link"][0], n2="")
    assert (bench.request(job).exclude, listed(bench)) == (("n1",), [])


def test_a_damaged_entry_stays_text_in_the_terminal(bench):
    break_node(bench)
    [path] = bench.host.root.paths.faults("test").iterdir()
    path.write_text(path.read_text().replace("uncorrectable", "\\u001b[2J"))
    printed = bench.command("doctor").stdout + bench.command("status", bench.submit()).stdout
    assert (printed.count("\\x1b[2J"), "\x1b" in printed) == (2, False)
