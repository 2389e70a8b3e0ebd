"""Races that chance brings about once in many thousands of histories, each staged on purpose."""

from dunscaith.adapter import Phase, Rebuff, SubmitError
from dunscaith.engine import advance, repeat_passes, submit_limit
from dunscaith.engine.queueing import requeue
from dunscaith.errors import SchedulerError
from dunscaith.node.batch.tasks import MonitorTask
from dunscaith.node.heartbeat import Heartbeat
from dunscaith.records import record
from dunscaith.spec.words import Cause
from dunscaith.supervisor import claim, supervise
from dunscaith.supervisor.attempt.srun import Launch
from dunscaith.supervisor.attempts import Attempts
from tests.simulation.aim import LASTING, TAKES_OVER, Aim, rules
from tests.simulation.history import History, live
from tests.simulation.slurm import Client
from tests.simulation.world import current

UNATTENDED = {"unattended": True, "same_job": False}


def lived(aim, seeds=20):
    """Live the aimed histories, and return all that has happened in them."""
    return set().union(*(live(seed, aim.tune).guarantees.met for seed in range(seeds)))


def test_a_shim_that_cannot_submit_repeats_a_requeue_that_failed(monkeypatch):
    callers, call_requeue = [], requeue._call_requeue

    def fail_at_first(context):
        callers.append(context.record.author.role)
        if len(callers) == 1:
            raise SchedulerError("the controller does not answer")
        call_requeue(context)

    monkeypatch.setattr(requeue, "_call_requeue", fail_at_first)
    terms = {"rules": rules(node_lost="requeue"), "nodes": 2, "spares": 0}
    site = LASTING | UNATTENDED
    timeline = {5: "lose_supervisors_node"}
    aim = Aim("", "success", terms, site, {"rule": "no-sbatch"}, timeline=timeline)
    repeated = 0
    for seed in range(20):
        callers.clear()
        live(seed, aim.tune)
        repeated += callers == ["shim", "shim"]
    assert repeated


def test_a_script_succeeds_though_no_order_reaches_its_monitors(monkeypatch):
    apply_answer = Heartbeat._apply_answer

    def lose_a_monitors(heartbeat, answer):
        if not (answer["order"] and isinstance(heartbeat.task, MonitorTask)):
            apply_answer(heartbeat, answer)

    monkeypatch.setattr(Heartbeat, "_apply_answer", lose_a_monitors)
    terms = {"rules": rules(launch_failed="restart"), "is_script": True, "nodes": 2, "spares": 0}
    aim = Aim("", "success", terms, {"lengths": [0.5], "lags": [0]})
    assert Cause.LAUNCH_FAILED not in lived(aim, 5)


def test_a_cancel_that_comes_while_slurm_is_slow_to_answer_stands(monkeypatch):
    histories, ask_limit = [], submit_limit.ask_limit

    def ask_slowly(context):
        if context.is_witness and context.run.phase is Phase.RUNNING:
            context.host.sleep(1.5)
            histories[-1].faults.cancel()
            context.host.sleep(1.5)
        return ask_limit(context)

    def tune(history):
        histories.append(history)
        terms, site = {"rules": rules(non_zero_exit="resubmit")}, {"unattended": True}
        Aim("", "crash", terms, site | {"same_job": False}, {"rule": "one-job"}).tune(history)

    monkeypatch.setattr(submit_limit, "ask_limit", ask_slowly)
    met = set().union(*(live(seed, tune).guarantees.met for seed in range(20)))
    assert Cause.CANCELLED in met


def test_a_chain_goes_on_when_a_follow_up_job_is_lost_and_no_supervisor_hands_over(monkeypatch):
    lost, submit, hand_over = [], Client.submit, supervise.hand_over_from

    def lose_the_last_jobs_first(client, request):
        if request.follow_up and request.token.startswith(f"{2:026}") and not lost:
            lost.append(request)
            raise SubmitError(Rebuff.UNCLEAR, "lost")
        return submit(client, request)

    monkeypatch.setattr(Client, "submit", lose_the_last_jobs_first)
    monkeypatch.setattr(repeat_passes, "tries", lambda *arguments: [0])
    monkeypatch.setattr(supervise, "hand_over_from", lambda *terms: lost or hand_over(*terms))
    site = UNATTENDED | {"lengths": [5]}
    for seed in range(10):
        lost.clear()
        live(seed, Aim("", "success", {"rules": []}, site, shape="job job job").tune)
        assert lost


def test_a_lease_runs_from_when_the_end_could_be_read(monkeypatch):
    publish = record.publish

    def stall_before_an_end(disk, path, data):
        if b'"node-lost"' in data and not current().cut_off:
            current().troubles.begin(60)
            current().stalls.begin(60)
            disk.world.sleep(60)
        return publish(disk, path, data)

    monkeypatch.setattr(record, "publish", stall_before_an_end)
    terms = {"rules": rules(node_lost="requeue"), "nodes": 1, "spares": 0}
    site = UNATTENDED | {"lengths": [200]}
    aim = Aim("", "success", terms, site, {"node_timeout": 10}, timeline={45: "lose_node"})
    assert Cause.NODE_LOST in lived(aim)


def test_a_dependent_goes_on_if_its_job_finishes_while_it_is_submitted(monkeypatch):
    follow_dependencies, stalled = advance.follow_dependencies, []

    def stall(context):
        if context.record.author.role == "submit":
            stalled.append(context.host.sleep(100))
        follow_dependencies(context)

    monkeypatch.setattr(advance, "follow_dependencies", stall)
    monkeypatch.setattr(supervise, "hand_over_from", lambda *terms: None)
    lived(Aim("", "success", {"rules": []}, UNATTENDED | {"lengths": [50]}, shape="job job"))
    assert stalled


def test_a_successor_is_missed_that_dies_with_its_parent_before_it_launches(monkeypatch):
    start = Launch.start

    def die(launch, *arguments):
        if current().name.startswith("successor"):
            world = current().stalls.world
            for each in [each for each in world.processes if each.step == "supervisor"]:
                world.crash(each)
            world.sleep(1)
        start(launch, *arguments)

    monkeypatch.setattr(Launch, "start", die)
    site, timeline = LASTING | UNATTENDED, {45: "hang_supervisor"}
    assert "takeover" in lived(Aim("", "success", TAKES_OVER, site, timeline=timeline))


def test_an_outage_leaves_a_requeued_run_its_time_to_settle():
    terms = {"rules": rules(node_lost="requeue"), "nodes": 1, "spares": 0}
    timeline = {45: "lose_node", 46: "full_disk"}
    for seconds in range(560, 600, 10):
        site = {"unattended": True, "same_job": True, "lengths": [200], "whiles": [seconds]}
        slurm = {"rule": "one-job", "node_timeout": 10, "accounting": False}
        assert "success" in lived(Aim("", "success", terms, site, slurm, timeline=timeline), 10)


def test_a_run_that_ends_unclaimed_is_requeued_though_the_first_look_fails(monkeypatch):
    conclude, failed = Attempts._conclude_unstarted, []

    def conclude_in_an_outage(attempts):
        if not failed:
            failed.append(attempts.host.history.slurm.down.begin(0.01))
        conclude(attempts)

    monkeypatch.setattr(Attempts, "_conclude_unstarted", conclude_in_an_outage)
    monkeypatch.setattr(
        claim, "reason_to_wait", lambda context: None if failed else claim.NotYet("", 1)
    )
    terms = {"rules": rules(time_limit="resubmit", preempted="requeue")}
    slurm = {"rule": "no-sbatch", "min_job_age": 2}
    aim = Aim("", "success", terms, UNATTENDED, slurm, timeline={45: "time_limit"})
    for seed in range(30):
        failed.clear()
        history = live(seed, aim.tune)
        assert Cause.TIME_LIMIT in history.guarantees.met
        assert not history.excused


def test_a_sweeps_follow_up_job_stays_until_the_next_job_has_its_own(monkeypatch):
    # For each try to give the next job a follow-up job, whether the sweep's was still there.
    tries, submit = [], Client.submit

    def lose_the_first(client, request):
        if request.follow_up and request.token.startswith(f"{1:026}") and request.after:
            queued = (job for job in client.slurm.queue.values() if job.run.ended_at is None)
            tries.append(any(job.request.follow_up for job in queued))
            if len(tries) == 1:
                raise SubmitError(Rebuff.UNCLEAR, "lost")
        return submit(client, request)

    monkeypatch.setattr(Client, "submit", lose_the_first)
    site, terms = UNATTENDED | {"lengths": [5]}, {"rules": rules(preempted="resubmit")}
    for seed in range(10):
        tries.clear()
        live(seed, Aim("", "success", terms, site, shape="sweep job").tune)
        assert tries[:2] == [True, True]


def test_a_follow_up_job_in_the_only_place_stays_for_a_run_that_is_ending(monkeypatch):
    late, submit, supervise = [], Client.submit, History._supervise

    def let_the_second_in_late(client, request):
        if client.slurm.all and not (request.follow_up or late):
            late.append(request)
            client.world.after(0.01, client.slurm.accept, request)
            raise SubmitError(Rebuff.UNCLEAR, "late")
        return submit(client, request)

    def be_preempted_at_once(history, run):
        is_followed = any(j.request.follow_up and not j.is_over for j in history.slurm.all)
        if run.restarts or run.job.request not in late or not is_followed:
            return supervise(history, run)
        run.befall("preempted")
        run.script.machine = history.batch_machine(run, run.nodes[0])
        history.slurm.stop(run.job, "PREEMPTED")
        return history.world.sleep(5)

    monkeypatch.setattr(Client, "submit", let_the_second_in_late)
    monkeypatch.setattr(History, "_supervise", be_preempted_at_once)
    terms = {"rules": rules(time_limit="resubmit", preempted="resubmit")}
    site, slurm = {"unattended": True, "same_job": True, "lengths": [70]}, {"rule": "one-job"}
    aim = Aim("", "success", terms, site, slurm, timeline={45: "time_limit"})
    met = set()
    for seed in range(20):
        late.clear()
        met |= live(seed, aim.tune).guarantees.met
    assert Cause.PREEMPTED in met


def test_a_requeue_is_allowed_after_an_outage_at_the_supervisors_start(monkeypatch):
    fall_back, outages = requeue.fall_back_on_requeue, []

    def meet_an_outage(context):
        if context.record.author.role == "supervisor" and not outages:
            outages.append(context.host.history.slurm.down.begin(10))
        return fall_back(context)

    monkeypatch.setattr(requeue, "fall_back_on_requeue", meet_an_outage)
    terms, site = {"rules": rules(time_limit="resubmit")}, UNATTENDED | {"lengths": [200]}
    aim = Aim("", "success", terms, site, {"rule": "no-sbatch"}, timeline={100: "time_limit"})
    for seed in range(10):
        outages.clear()
        assert not live(seed, aim.tune).excused
        assert outages
