"""Evidence to cause."""

from datetime import UTC, datetime, timedelta

import pytest

from dunscaith.policy.classify import classify, in_brief
from dunscaith.policy.evidence import (
    Actor,
    Evidence,
    Failure,
    Findings,
    Note,
    Outcome,
    Sign,
    SupervisorReport,
    TaskReport,
)


def at(second):
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=second)


def task(number, outcome=Outcome.EXITED_ZERO, signalled=None, **more):
    signalled_at = None if signalled is None else at(signalled)
    return TaskReport(
        task=number, node=f"n{number}", outcome=outcome, signalled_at=signalled_at, **more
    )


def failed(number, second=5, code=1, signalled=None, **kind):
    failure = Failure(node=f"n{number}", rank=number, exit_code=code, at=at(second), log="", **kind)
    return task(number, Outcome.FAILED, signalled, failure=failure)


def sign(cause, **more):
    return Sign(cause=cause, detail=cause, **more)


def report(**more):
    return SupervisorReport(at=at(10), **more)


def noted(**more):
    return Note(attempt=1, **more)


def ran(*tasks, signs=(), **more):
    nodes = {"nodes": ("n0", "n1"), "supervisor_node": "n0", "task_count": 2}
    return Evidence(tasks=tasks, signs=tuple(signs), **nodes, **more)


KILLED = task(1, Outcome.KILLED)
SAVED = (task(0, signalled=1), task(1, signalled=1))
CLEAN = (task(0), task(1))
SELF_REQUEUED = {"supervisor": report(warned_at=at(1)), "signs": [sign("requeued")]}
BY_ROOT, BY_OWNER = (sign("cancelled", actor=who) for who in (Actor.ADMINISTRATOR, Actor.USER))
PREEMPTED = sign("preempted", at=at(1), explains_cancel=True)
NOT_LAUNCHED = sign("launch-failed", explains_cancel=True)

CASES = {
    "every task exits 0": (ran(task(0), task(1)), None),
    "success outranks a later cancel": (ran(task(0), task(1), signs=[BY_ROOT]), None),
    "exit 0 after a signal, with the done file": (ran(*SAVED, done_file=True), None),
    "exit 0 after a signal, without it": (ran(*SAVED, signs=[PREEMPTED]), "preempted"),
    "exit 0 where only the done file counts": (ran(*CLEAN, require_done=True), "time-limit"),
    "the same, with it": (ran(*CLEAN, require_done=True, done_file=True), None),
    "exit 0 after making the stop file": (ran(*CLEAN, stop_file=True), "time-limit"),
    "a noted success, and a stop file": (
        ran(note=noted(succeeded=True), stop_file=True),
        "time-limit",
    ),
    "exit 0 on a signal that no shim had yet": (
        ran(*CLEAN, signs=[PREEMPTED], overtaken=True),
        "preempted",
    ),
    "death by a signal that no shim had yet, after the supervisor's loss": (
        ran(failed(0, code=143), KILLED, final_state="FAILED", overtaken=True),
        "unknown",
    ),
    "it answers the warning with a requeue": (
        ran(*SAVED, **SELF_REQUEUED, covered={"requeued"}),
        "requeued",
    ),
    "the same, with a rule for the limit": (
        ran(*SAVED, **SELF_REQUEUED, covered={"requeued", "time-limit"}),
        "time-limit",
    ),
    "Slurm requeues what it preempts": (
        ran(*SAVED, signs=[PREEMPTED], restarted=True, covered={"requeued"}),
        "preempted",
    ),
    "a role finishes, and the others die of the stop signal": (
        ran(task(0), failed(1, code=143, signalled=1), supervisor=report(finisher="trainer")),
        None,
    ),
    "a role finishes after another has failed": (
        ran(task(0), failed(1), supervisor=report(finisher="trainer")),
        "non-zero-exit",
    ),
    "the done file alone": (ran(failed(0), KILLED, done_file=True), "non-zero-exit"),
    "Slurm says COMPLETED and no task does": (ran(final_state="COMPLETED"), "unknown"),
    "one task of two exits 0": (ran(task(0), supervisor=report()), "node-lost"),
    "a cancel": (ran(*SAVED, signs=[BY_ROOT]), "cancelled"),
    "a cancel outranks a crash": (ran(failed(0), KILLED, signs=[BY_ROOT]), "cancelled"),
    "a preemption recorded as root's cancel": (ran(signs=[BY_ROOT, PREEMPTED]), "preempted"),
    "the owner cancels during a preemption": (ran(signs=[BY_OWNER, PREEMPTED]), "cancelled"),
    "root cancels during the grace": (ran(signs=[BY_ROOT, sign("preempted")]), "cancelled"),
    "root's cancel before any start": (Evidence(signs=(BY_ROOT,)), "cancelled"),
    "a prolog recorded as root's cancel": (
        Evidence(signs=(BY_ROOT, NOT_LAUNCHED)),
        "launch-failed",
    ),
    "a signal from nobody known": (ran(*SAVED, supervisor=report(), in_queue=True), "cancelled"),
    "the same, once Slurm has forgotten": (ran(*SAVED, supervisor=report()), "unknown"),
    "a crash in the grace": (ran(failed(0, signalled=1), KILLED, signs=[PREEMPTED]), "preempted"),
    "a crash before the grace": (ran(failed(0, 0), KILLED, signs=[PREEMPTED]), "non-zero-exit"),
    "preemption outranks a lost node": (ran(signs=[sign("node-lost"), PREEMPTED]), "preempted"),
    "Slurm reports a node failure": (ran(signs=[sign("node-lost")]), "node-lost"),
    "a missed heartbeat": (ran(failed(0), supervisor=report(lost=("n1",))), "node-lost"),
    "a lost supervisor": (ran(KILLED, supervisor_lost=True), "node-lost"),
    "the survivor exits 1 first": (ran(failed(0, follows_peer=True)), "node-lost"),
    "a killed supervisor is no lost node": (ran(KILLED, final_state="FAILED"), "unknown"),
    "Slurm's limit": (ran(*SAVED, signs=[sign("time-limit")]), "time-limit"),
    "a stop after the warning": (ran(*SAVED, supervisor=report(warned_at=at(1))), "time-limit"),
    "a crash before the limit": (
        ran(failed(0), KILLED, signs=[sign("time-limit")]),
        "non-zero-exit",
    ),
    "the limit's SIGTERM reaches a worker first": (
        ran(failed(0, code=143), KILLED, signs=[sign("time-limit")]),
        "time-limit",
    ),
    "SIGTERM from nobody known": (ran(failed(0, code=143), KILLED), "non-zero-exit"),
    "killed for memory": (ran(failed(0), KILLED, signs=[sign("out-of-memory")]), "out-of-memory"),
    "exit 137 alone": (ran(failed(0, code=137), KILLED), "non-zero-exit"),
    "a GPU's memory": (ran(failed(0, gpu_out_of_memory=True), KILLED), "out-of-memory"),
    "a GPU's memory, second": (
        ran(failed(0, 1), failed(1, gpu_out_of_memory=True)),
        "non-zero-exit",
    ),
    "no such program": (ran(task(0, Outcome.NOT_STARTED), KILLED), "launch-failed"),
    "srun starts nothing": (ran(supervisor=report(unheard=("n0", "n1"))), "launch-failed"),
    "no supervisor starts": (Evidence(final_state="FAILED"), "launch-failed"),
    "22.05 calls a killed script a failed launch": (ran(signs=[NOT_LAUNCHED]), "unknown"),
    "a stall": (ran(KILLED, supervisor=report(stalled=True)), "non-zero-exit"),
    "a requeue": (ran(*SAVED, signs=[sign("requeued")], restarted=True), "requeued"),
    "an unexplained restart": (ran(restarted=True), "requeued"),
    "nothing at all": (ran(), "unknown"),
    "a note of success": (ran(note=noted(succeeded=True), signs=[sign("time-limit")]), None),
    "a note that was cut short": (ran(note=noted()), "unknown"),
    "a note outranks the time limit that came while the disk was full": (
        ran(note=noted(cause="non-zero-exit"), signs=[sign("time-limit")]),
        "non-zero-exit",
    ),
    "a cancel outranks a note": (ran(note=noted(cause="preempted"), signs=[BY_OWNER]), "cancelled"),
    "a note of a clean stop": (ran(note=noted(cause="preempted", clean=True)), "preempted"),
    "the same, with the done file": (
        ran(note=noted(cause="preempted", clean=True), done_file=True),
        None,
    ),
    "a note of a crash, with the done file": (
        ran(note=noted(cause="non-zero-exit"), done_file=True),
        "non-zero-exit",
    ),
    "the supervisor is killed after the warning": (
        ran(*SAVED, interim=Findings(warned_at=at(1)), final_state="FAILED"),
        "time-limit",
    ),
    "it is killed after a stall": (ran(KILLED, interim=Findings(stalled=True)), "non-zero-exit"),
    "it is killed after a lost node": (ran(interim=Findings(lost=("n1",))), "node-lost"),
    "it is killed after a role has finished": (ran(task(0), interim=Findings(finisher="a")), None),
    "its report outranks its interim findings": (
        ran(failed(0), KILLED, supervisor=report(), interim=Findings(lost=("n1",))),
        "non-zero-exit",
    ),
    "a health check hangs": (
        ran(KILLED, supervisor=report(unready=("n1",), stalled=True)),
        "launch-failed",
    ),
    "the same, and the supervisor is killed": (
        ran(interim=Findings(unready=("n1",))),
        "launch-failed",
    ),
    "a prolog hangs": (ran(supervisor=report(unheard=("n1",), stalled=True)), "launch-failed"),
    "the job is ended just after a prolog has hung": (
        ran(supervisor=report(unheard=("n1",), stalled=True, terminated=True)),
        "launch-failed",
    ),
}


@pytest.mark.parametrize(("evidence", "cause"), CASES.values(), ids=CASES)
def test_the_cause(evidence, cause):
    ending = classify(evidence)
    assert ending.cause == cause
    assert ending.detail


@pytest.mark.parametrize(
    ("tasks", "rank"),
    [((failed(0, 6), failed(1, 5)), 1), ((failed(0, 4, follows_peer=True), failed(1, 5)), 1)],
    ids=["the earliest", "not the one that lost its peer"],
)
def test_the_first_failure(tasks, rank):
    assert classify(ran(*tasks)).failure.rank == rank


def test_only_an_ending_that_rests_on_absence_is_inferred():
    assert classify(ran()).inferred
    assert classify(ran(signs=[sign("cancelled")])).inferred
    assert not classify(ran(failed(0), KILLED)).inferred


@pytest.mark.parametrize(("code", "cause"), [(137, "node-lost"), (3, "non-zero-exit")])
def test_a_script_whose_step_was_killed_for_a_lease_has_not_crashed(code, cause):
    cut_off = task(1, Outcome.KILLED, expired=True, orphaned=True)
    assert classify(ran(failed(0, code=code), cut_off, supervisor=report())).cause == cause


@pytest.mark.parametrize(
    ("expired_at", "is_batch", "succeeds"), [(6, True, True), (5, True, False), (6, False, False)]
)
def test_a_lease_that_runs_out_after_the_scripts_end_spoils_nothing(expired_at, is_batch, succeeds):
    monitor = task(1, Outcome.KILLED, expired=True, exited_at=at(expired_at))
    ending = classify(ran(task(0, exited_at=at(5)), monitor, is_batch=is_batch))
    assert (ending.cause is None) is succeeds


def test_a_node_is_blamed_only_when_silence_singles_it_out():
    assert classify(ran(signs=[sign("node-lost")])).bad_nodes == ()
    assert classify(ran(KILLED, signs=[sign("node-lost")])).bad_nodes == ("n0",)
    assert classify(ran(task(0, Outcome.UNHEALTHY), KILLED)).bad_nodes == ("n0",)


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        ({"code": 1}, True),
        ({"code": 143}, False),
        ({"code": 138}, False),
        ({"follows_peer": True}, False),
    ],
    ids=["a crash", "SIGTERM", "the stop signal", "a peer has left"],
)
def test_a_failure_after_the_stop_is_shown_if_it_is_the_saves(kind, shown):
    tasks = (task(0, signalled=1), failed(1, signalled=1, **kind))
    ending = classify(ran(*tasks, signs=[PREEMPTED], stop_signal=10))
    assert (ending.cause, ending.failure) == ("preempted", tasks[1].failure if shown else None)


def test_a_node_that_was_not_ready_in_time_is_named_and_blamed():
    ending = classify(ran(supervisor=report(unready=("n1",), stalled=True)))
    assert ending.bad_nodes == ("n1",)
    assert ending.detail.startswith("on n1: healthCheck")
    assert ending.detail.endswith("within stallAfter")


@pytest.mark.parametrize("evidence", [evidence for evidence, _ in CASES.values()], ids=CASES)
def test_a_note_alone_gives_the_ending_that_it_was_made_from(evidence):
    def essence(ending):
        first = ending.failure
        failure = first and (first.node, first.rank, first.exit_code, first.at)
        return ending.cause, ending.bad_nodes[:1], failure, ending.host_out_of_memory

    ending = classify(evidence)
    assert essence(classify(ran(note=in_brief(1, ending, evidence)))) == essence(ending)


@pytest.mark.parametrize(
    ("tasks", "more", "answer"),
    [
        ((failed(0, code=143, signalled=1),), {}, "that signal, SIGTERM, killed it"),
        ((failed(0, code=138, signalled=1),), {"stop_signal": 10}, "SIGUSR1, killed it"),
        ((failed(0, code=143, signalled=1),), {"saved_step": 7}, "it saved step 7 and exited"),
        (SAVED, {}, "it exited with code 0"),
        ((failed(0, signalled=1),), {}, "not exit cleanly; rank 0 on n0 exited with code 1"),
    ],
)
def test_a_time_limit_says_what_the_command_did_with_the_signal(tasks, more, answer):
    ending = classify(ran(*tasks, supervisor=report(warned_at=at(1)), **more))
    assert (ending.cause, ending.detail.endswith(answer)) == ("time-limit", True)


@pytest.mark.parametrize("tasks", [SAVED, (failed(0, code=143, signalled=1), KILLED)])
def test_a_stop_for_idle_gpus_is_no_success_and_no_cancel(tasks):
    ending = classify(ran(*tasks, supervisor=report(idle_at=at(1)), in_queue=True))
    assert (ending.cause, ending.detail[:5]) == ("non-zero-exit", "idle:")
