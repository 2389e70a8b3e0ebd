"""Each check catches a bug that is put in on purpose, and misses each mend for an outage.

A case aims the histories at its fault, so that a few of them find it whatever the seeds.
"""

import json
from datetime import timedelta
from unittest.mock import patch

import pytest

from dunscaith.actions import job as job_actions
from dunscaith.engine import advance, connections, queue_view, repeat_passes
from dunscaith.engine import record_format as formats
from dunscaith.engine.context import Context
from dunscaith.engine.delivery import notify, upload
from dunscaith.engine.observing import dependencies, ending, evidence, observe
from dunscaith.engine.queueing import cleanup, follow_up, requeue, submission
from dunscaith.engine.request import build_request
from dunscaith.groups.sweep import holders, members, sync
from dunscaith.node.heartbeat import Heartbeat as ShimHeartbeat
from dunscaith.policy import classify, decide
from dunscaith.policy.after import Verdict
from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending, TaskReport
from dunscaith.query import listing
from dunscaith.records import keys, record, reports
from dunscaith.records.events import TurnedAway
from dunscaith.records.job import ResolvedJob
from dunscaith.records.root import Root
from dunscaith.records.state import JobState
from dunscaith.records.sweep import Sweep
from dunscaith.submitting import create
from dunscaith.supervisor import attempts, claim, supervise
from dunscaith.supervisor.attempt import heartbeat, poller, steering, step
from dunscaith.supervisor.node_steps.preparation import Preparation
from dunscaith.supervisor.pack import worker
from dunscaith.supervisor.sentinel import Sentinel
from dunscaith_slurm import script
from tests.simulation.aim import LASTING, TAKES_OVER, Aim, rules
from tests.simulation.history import live

MOST_HISTORIES = 2000


class Bug(Aim):
    """`caught` is part of the guarantee that must break. `change` is as for `patch.object`."""

    def __init__(self, caught, change, *aim, **more):
        super().__init__(*aim, **more)
        self.caught, self.change = caught, change


def walk_in(context, allocation, token, roll_call, real=claim.try_claim):
    run = context.view.run(allocation.handle, token)
    if run and run.nodes:
        return claim._claim(context, allocation, run, roll_call)
    return real(context, allocation, token, roll_call)


def claim_and_leave(context, allocation, token, roll_call, real=claim.try_claim):
    real(context, allocation, token, roll_call)
    return TurnedAway(token=token, handle=allocation.handle, restarts=0, reason="")


def submit_first(context, intent, real=submission.send):
    paths = context.host.root.paths
    context.scheduler.submit(build_request(context.job, context.state, intent, paths))
    real(context, intent)


def retry_anyway(cause, history, situation):
    return Decision(state="pending", action="resubmit")


def any_exit_zero_is_success(found, real=classify.success):
    clean = found.tasks and all(task.outcome == "exited-zero" for task in found.tasks)
    return Ending(cause=None, detail="") if clean else real(found)


def requeue_twice(context, real=requeue.requeue):
    context.scheduler.requeue(context.state.attempt.handle)
    real(context)


def run_again(self, claimed, report):
    self.run_attempt(claimed, False)


def run_another(self, claimed, report):
    self.run_attempt(claimed.model_copy(update={"attempt": claimed.attempt + 1}), False)


def close_or_die(self, real=step.Step._close):
    self.record.disk.remove(self.record.paths.task_config(self.claim.attempt, 0))
    real(self)


def log_in_the_root(request, real=script.sbatch_options):
    return [*real(request), f"--output={request.log}"]


def give_up(host, job, cause):
    raise cause


def count_strays(job, attempt, real=reports.read_reports):
    for name in job.listing(job.paths.attempt(attempt).ends):
        name.startswith("task-") and int(name[5:-5])
    return real(job, attempt)


def only_the_newest_way(self, errors):
    yield self._host.scheduler(self._records[0])


def parse_first(secret, datagram, real=heartbeat.is_sealed):
    return datagram[:1] in (b"[", b"{") and json.loads(datagram) and real(secret, datagram)


def trust_the_summary(host, ids, real=listing._active_rows):
    for job_id in ids:
        summary = listing.read_summary(f"{host.root.paths.jobs}/{job_id}")
        running = summary and summary.state == "running"
        yield from [listing._row(job_id, "", summary)] if running else real(host, [job_id])


def read_all_or_nothing(self, real=poller.Poller._read_record):
    self._record.refresh()
    real(self)


def nothing(*arguments):
    return None


RETRY_ALL = rules(non_zero_exit="resubmit", preempted="resubmit", cancelled="resubmit")
LEASED = {"rules": rules(node_lost="resubmit"), "nodes": 2}
UNLEASED = {"rules": rules(non_zero_exit="restart"), "nodes": 2}
PREEMPTIBLE = {"rules": rules(preempted="resubmit", launch_failed="resubmit")}
PREPARED = {"prepares": True}

GUARANTEES = {
    "no claim is refused": Bug(
        "an attempt is claimed after",
        (attempts, "try_claim", walk_in),
        "requeue",
        terms={"rules": [{"on": ["requeued"], "action": "escalate"}]},
    ),
    "earlier tasks are not waited for": Bug(
        "two attempts run at once",
        (claim, "_may_be_alive", nothing),
        "lose_node",
        "success",
        LEASED | {"spares": 0, "nodes": 1},
        {"lengths": [70], "whiles": [30]},
        {"node_timeout": 10},
    ),
    "a shim keeps no lease": Bug(
        "a task outlives its lease",
        (ShimHeartbeat, "_lease_end", lambda self: self.answered_at + 40),
        "lose_node",
        terms=LEASED,
        history={"lengths": [70]},
    ),
    "events have no nonce": Bug(
        "one intent is submitted twice",
        (record, "new_nonce", lambda: ""),
        "cancel",
        terms={"rules": RETRY_ALL},
        history={"containers": True},
    ),
    "a claim is dropped": Bug(
        "claimed and never started", (attempts, "try_claim", claim_and_leave)
    ),
    "a worker that Slurm signals first passes for finished": Bug(
        "a false success",
        (evidence, "is_overtaken", nothing),
        "preempt kill_supervisor",
        history={"cgroups": False, "stopped_code": 0, "lengths": [70]},
    ),
    "a failed preparation passes": Bug(
        "a task starts unprepared", (Preparation, "_raise_if_failed", nothing), terms=PREPARED
    ),
    "prepareJob is not recorded": Bug(
        "prepareJob runs after a task",
        (Preparation, "_record_prepared", nothing),
        terms=PREPARED | {"rules": RETRY_ALL},
    ),
    "a restart prepares its nodes again": Bug(
        "a node is prepared twice",
        (Preparation, "_nodes_with", lambda self, *statuses: set()),
        terms=PREPARED | UNLEASED,
    ),
    "sbatch comes before its intent": Bug("with no intent", (submission, "send", submit_first)),
    "a running job passes for a leftover": Bug(
        "a running attempt is cancelled",
        (cleanup, "is_retired", lambda state, run: state.attempt.claim),
    ),
    "leftovers stay": Bug(
        "a job is left in the queue",
        (advance, "cancel_leftovers", lambda context, phases, keep_follow_up: None),
        terms={"rules": [{"on": ["non-zero-exit"], "action": "hold", "for": "2m"}]},
    ),
    "a marker stays": Bug("a marker is left", (Root, "unmark", nothing)),
    "no end is seen": Bug("a job never finishes", (observe, "_over", nothing)),
    "a job is retried with no rule": Bug(
        "a job goes on with no rule", (decide, "_without_rule", retry_anyway), terms={"rules": []}
    ),
    "an administrator is overruled": Bug(
        "a cancel is undone", (decide, "_veto", nothing), "cancel", terms={"rules": RETRY_ALL}
    ),
    "a requeue is repeated": Bug(
        "one requeue is made twice",
        (advance, "requeue", requeue_twice),
        terms={"rules": rules(non_zero_exit="requeue")},
    ),
    "budgets are miscounted": Bug(
        "a budget is passed",
        (JobState, "spent", property(lambda self, real=JobState.spent: real.fget(JobState()))),
        fates="crash",
        terms=UNLEASED,
    ),
    "a supervisor runs its attempt again": Bug(
        "an attempt runs twice", (attempts.Attempts, "_conclude", run_again)
    ),
    "a job goes on past its budget unrecorded": Bug(
        "the command runs more often than a rule allows",
        (attempts.Attempts, "_conclude", run_another),
        fates="crash",
        terms={"rules": []},
    ),
    "a save passes for success": Bug(
        "a false success", (classify, "success", any_exit_zero_is_success), "preempt"
    ),
    "Slurm's word is ignored": Bug(
        "the cause is unknown", (classify, "_sign", nothing), "time_limit", terms={"nodes": 1}
    ),
    "nobody is told": Bug(
        "somebody is never told", (notify, "MOST_TRIES", 1), terms={"notifies": True}
    ),
    "an upload does not wait for the tasks": Bug(
        "the last outputs are never uploaded",
        (upload, "_has_stopped_writing", lambda context, attempt: True),
        "owners_word",
        terms={"uploads": True},
    ),
    "a replica is opened whoever holds its key": Bug(
        "two unfinished jobs have one key",
        (create, "key_holder", lambda root, key, again: (keys.last_claim(root, key), None)),
        "owners_word",
        terms={"replicas": True},
    ),
    "a format is raised under an older supervisor": Bug(
        "a format is raised too soon",
        (formats, "_older_release", nothing),
        "later_event",
        history={"mixed": True},
    ),
    "a newer format is not refused": Bug(
        "an older release acts on a newer job",
        (record, "decode_event", lambda data, known, real=record.decode_event: real(data, 2)),
        "later_event owners_word",
        "crash",
        {"rules": [{"on": ["non-zero-exit"], "action": "hold"}]},
        history={"mixed": True, "lengths": [0.5], "ambush_rate": 1},
    ),
}
OUTAGES = {
    "the supervisor cannot tidy a read-only root": Bug(
        "a supervisor crashes", (step.Step, "_close", close_or_die), "read_only_root"
    ),
    "a success is not noted in Slurm": Bug(
        "a success is missed",
        (attempts, "note_ending", nothing),
        "full_disk",
        "success",
        {"warns": True},
    ),
    "a crash is not noted in Slurm": Bug(
        "and the truth is ['non-zero-exit']",
        (attempts, "note_ending", nothing),
        "full_disk",
        "crash",
        {"warns": True},
    ),
    "a follow-up job logs to the root": Bug(
        "nobody carries the job on",
        (script, "sbatch_options", log_in_the_root),
        "absent_root preempt",
        terms=PREEMPTIBLE,
        history={"unattended": True},
    ),
    "a follow-up job does not outlast an outage": Bug(
        "nobody carries the job on",
        (script, "MOST_FOLLOW_UP_RESTARTS", 0),
        "absent_root preempt",
        terms=PREEMPTIBLE,
        history={"unattended": True},
    ),
    "a root that is away passes for an empty one": Bug(
        "a supervisor crashes",
        (record.Record, "listing", lambda self, directory: self.disk.names(directory)),
        "flicker preempt",
        terms=PREEMPTIBLE,
        history={"fault_rate": 0, "whiles": [30], "lengths": [0.5]},
        timeline={0.1: "flicker"},
    ),
    "cancel needs the disk": Bug(
        "a cancel stops nothing",
        (job_actions, "_cancel_unrecorded", give_up),
        "full_disk owners_word",
    ),
    "a cancel's note is ignored": Bug(
        "a rule undoes its owner's cancel",
        (observe, "is_cancelled", nothing),
        "full_disk owners_word",
        terms={"rules": RETRY_ALL},
    ),
    "a cancel that no log could record is overlooked": Bug(
        "a cancel is undone",
        (observe, "_may_be_cancelled", nothing),
        "cancel_unlogged",
        "crash",
        {"rules": RETRY_ALL},
        {"fault_rate": 0, "lengths": [0.5], "whiles": [2]},
    ),
    "a run is judged by a record that is behind Slurm": Bug(
        "a released job is turned away",
        (Context, "caught_up", property(lambda self: not self.view.error, nothing)),
        "hold hold flicker",
        terms={"rules": rules(non_zero_exit="resubmit")},
        history={"fault_rate": 0.05, "whiles": [30], "lengths": [0.5]},
    ),
    "a stray file is read": Bug(
        "a pass crashes", (evidence, "read_reports", count_strays), "leave_stray"
    ),
    "only the newest job's way to Slurm is tried": Bug(
        "a job never finishes",
        (connections.Connections, "_each", only_the_newest_way),
        "kill_supervisor",
        terms=UNLEASED,
        history={"neighbour": "Z" * 26, "fault_rate": 0},
    ),
    "a datagram is parsed before its token is checked": Bug(
        "a supervisor crashes", (heartbeat, "is_sealed", parse_first), "send_garbage"
    ),
    "a task that has ended unheard blames the supervisor": Bug(
        "the cause is node-lost",
        (TaskReport, "is_own_doing", lambda self, leased: False),
        "drop_udp",
        "success",
        UNLEASED,
        {"fault_rate": 0, "lengths": [5], "lags": [60], "whiles": [400]},
    ),
    "the warning is not written down": Bug(
        "the cause is",
        (poller.Poller, "save_findings", nothing),
        "kill_supervisor",
        "success",
        {"warns": True},
        {"fault_rate": 0, "lengths": [70]},
    ),
    "a failure is left to a supervisor that hangs": Bug(
        "a failure ends nothing",
        (observe, "check_supervisor", lambda context: evidence.Supervisor.PRESENT),
        "hang_supervisor",
        "crash",
        UNLEASED,
        {"fault_rate": 0, "lengths": [5], "whiles": [400]},
    ),
    "one shim's lease vouches for every task": Bug(
        "two attempts run at once",
        (ending, "alive_for", lambda context, attempt: timedelta()),
        "drop_udp",
        "success",
        LEASED | {"warns": True, "grace": 50},
        {"fault_rate": 0, "lengths": [70], "whiles": [30]},
    ),
    "an end goes unread if a newer release has written after it": Bug(
        "two attempts run at once",
        (poller.Poller, "_read_record", read_all_or_nothing),
        fates="success",
        terms=LEASED | {"nodes": 1, "spares": 0},
        history={"mixed": True, "lengths": [400]},
        timeline={5: "lose_node"} | dict.fromkeys(range(15, 200, 8), "later_event"),
    ),
    "a hung launch is not timed": Bug(
        "the nodes idle",
        (steering, "SHORTEST_LAUNCH_TIMEOUT", steering.LAUNCH_TIMEOUT),
        fates="hung-prolog hung-check",
        terms={"stalls": True},
    ),
    "list trusts the summary of a running job": Bug(
        "list and status disagree",
        (listing, "_active_rows", trust_the_summary),
        "hang_supervisor outage",
        terms=LEASED,
    ),
}


def with_one_more(terms, *arguments, real=holders.next_slots, **more):
    return real(terms.model_copy(update={"max_running": terms.max_running + 1}), *arguments, **more)


def skip_a_turn(self, start, stop=None, real=Sweep.turns):
    return [turn for turn in real(self, start, stop) if turn.member != 1]


def take_without_asking(sweep, turn):
    record = sweep.member(turn.member) or members._open(sweep, turn.member)
    if record.state.finished:
        create.reopen(sweep.root, record, {"S": "c"})
    return record


def hand_over_after_the_save(host, record, own, real=supervise.hand_over_from):
    while any(each.alive for each in host.history.guarantees.executions):
        host.sleep(1)
    real(host, record, own)


RESUBMITS = {"rules": rules(node_lost="resubmit", non_zero_exit="resubmit")}
EXPERIMENTS = {
    "a sweep gives a slot too many": Bug(
        "more members than maxRunning", (holders, "next_slots", with_one_more), shape="sweep"
    ),
    "a pack starts a member while an earlier attempt may be alive": Bug(
        "two attempts run at once",
        (worker, "reason_to_wait", lambda context: None),
        "lose_node hang_supervisor",
        terms={"rules": rules(node_lost="resubmit")},
        history=LASTING | {"lengths": [200], "whiles": [400]},
        packed=True,
    ),
    "a pack's note speaks for all its members": Bug(
        "a false success",
        (
            queue_view,
            "of_member",
            lambda text, index, attempt: f"attempt={attempt}&succeeded=True" * ("ok" in text),
        ),
        "full_disk kill_supervisor",
        history={"whiles": [400]},
        packed=True,
    ),
    "a pack takes more members than it has room for": Bug(
        "more members than room",
        (worker.Worker, "is_full", False),
        slurm={"per_node": 1},
        packed=True,
    ),
    "a pack stays with nothing to run": Bug(
        "the nodes stay allocated",
        (worker.Worker, "stop", lambda *arguments: None),
        history={"unattended": True},
        packed=True,
    ),
    "a sweep skips a member": Bug(
        "a member is forgotten", (Sweep, "turns", skip_a_turn), fates="success", shape="sweep"
    ),
    "a pass reopens a member whose turn is over": Bug(
        "a member runs twice", (holders, "open_turn", take_without_asking), shape="sweep"
    ),
    "a sweep has no follow-up": Bug(
        "nobody carries the job on",
        (sync, "follow_jobs", lambda *arguments, **more: None),
        "lose_node",
        terms=RESUBMITS,
        history={"unattended": True},
        shape="sweep",
    ),
    "a dependent has no follow-up": Bug(
        "nobody carries the job on",
        (advance, "follow_dependencies", lambda context: None),
        "lose_node",
        "success",
        RESUBMITS,
        {"unattended": True, "fault_rate": 0.02},
        shape="job job",
    ),
    "a supervisor hands over only after a long save": Bug(
        "nobody carries the job on",
        (supervise, "hand_over_from", hand_over_after_the_save),
        "time_limit",
        "success",
        {"rules": []},
        {"unattended": True, "lengths": [5]},
        {"rule": "one-job"},
        "sweep",
    ),
    "no requeue stands in for a follow-up": Bug(
        "nobody carries the job on",
        (follow_up, "_requeue_one_of", nothing),
        "lose_node",
        "success",
        {"rules": [], "nodes": 1, "spares": 0},
        {"unattended": True, "lengths": [5], "same_job": False},
        {"rule": "one-job"},
        "job job",
    ),
    "a call that fails is not made again": Bug(
        "nobody carries the job on",
        (repeat_passes, "tries", lambda *arguments: [0]),
        fates="success",
        history={"unattended": True, "lengths": [0.5]},
        slurm={"rule": "one-job", "flakiness": 0.1},
        shape="sweep",
    ),
    "a dependent does not wait": Bug(
        "a dependent starts early", (dependencies, "judge", lambda *_: Verdict.MET), shape="job job"
    ),
    "new resources keep the old allocation": Bug(
        "an attempt runs without its new resources",
        (ResolvedJob, "allocation", ()),
        "update",
        history={"updates": True},
    ),
}
TAKEOVERS = {
    "a supervisor that was replaced goes on": Bug(
        "two supervisors act",
        (attempts.Attempts, "is_replaced", False),
        "hang_supervisor",
        "success",
        TAKES_OVER,
        LASTING,
    ),
    "a successor does not wait for the other shims' leases": Bug(
        "two attempts run at once",
        (heartbeat.Heartbeat, "_lease_bound", lambda self: {}),
        fates="success",
        terms=TAKES_OVER | {"nodes": 3, "spares": 1},
        history={"lengths": [70], "whiles": [30]},
        timeline={10: "drop_udp", 25: "lose_supervisors_node"},
    ),
    "a supervisor that was replaced does not watch its successor": Bug(
        "the nodes stay allocated",
        (supervise, "follow_up", nothing),
        fates="success",
        terms=TAKES_OVER | {"nodes": 1, "spares": 1},
        history=LASTING | {"unattended": True},
        timeline={5: "hang_supervisor", 45: "lose_supervisors_node"},
    ),
    "no sentinel acts": Bug(
        "the nodes stay allocated",
        (
            Sentinel,
            "run",
            lambda self, machine, hears: supervise.sleep_unless_ended(self.host, machine, 7200),
        ),
        "lose_chassis",
        "success",
        TAKES_OVER | {"nodes": 1},
        {"lengths": [5], "unattended": True},
    ),
    "no roll call is held": Bug(
        "a restart takes a dead spare",
        (supervise, "absent_nodes", lambda *arguments: set()),
        "lose_chassis",
        "success",
        TAKES_OVER,
        LASTING,
    ),
    "every loss of a node is free": Bug(
        "a loss is not counted",
        (ending, "is_same_loss", lambda *arguments: True),
        "lose_node",
        "success",
        TAKES_OVER,
        LASTING,
    ),
}
BUGS = GUARANTEES | OUTAGES | EXPERIMENTS | TAKEOVERS


@pytest.mark.parametrize("name", BUGS)
def test_the_simulation_catches_it_when(name):
    bug = BUGS[name]
    for seed in range(MOST_HISTORIES):
        try:
            with patch.object(*bug.change):
                live(seed, bug.tune)
        except AssertionError as broken:
            if bug.caught in str(broken).partition("\n")[0]:
                live(seed, bug.tune)  # the same history is sound without the bug
                return
    pytest.fail("no history caught it")
