"""A script that nobody has edited gets each guarantee that a job file has."""

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import slurm_ids, story, trainer_line
from tests.cluster.test_causes import preempt

TWO_NODES = "#SBATCH --nodes=2"


def srun(*acts):
    return f"srun {trainer_line(*acts)}"


def resilience(key, value):
    return f"--set=extensions.resilience.{key}={value}"


def first_failure(status, attempt=1):
    failure = status["attempts"][attempt - 1]["failure"]
    return failure["rank"], failure["node"], failure["lastLines"][-1]


def is_running(cluster, pattern):
    return any(
        cluster.run("pgrep", "-f", pattern, host=node, check=False).stdout for node in ("n1", "n2")
    )


def test_a_crash_behind_tee_is_retried_and_blamed_on_its_rank(me, home):
    line = f"srun -K --jobid $SLURM_JOB_ID {trainer_line('crash:3@1', 'done')} 2>&1 | tee -a log"
    job = me.submit_script(TWO_NODES, line, "echo over", flags=["--retry", "non-zero-exit:3"])
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert first_failure(status) == (1, "n2", "the loss is not a number")
    assert (home / f"slurm-{job.slurm_id}.out").read_text().count("over\n") == 2


@pytest.mark.parametrize(
    ("act", "line"),
    [
        ("gpu@1", "srun -K {}"),
        pytest.param("eat@1", "srun -K {}", marks=pytest.mark.native),
        pytest.param("eat@1", "/usr/bin/srun -K {}", marks=pytest.mark.native),
        pytest.param("eat", "{}", marks=pytest.mark.native),
    ],
)
def test_out_of_memory_is_the_cause(me, act, line):
    job = me.submit_script(TWO_NODES, "#SBATCH --mem=200M", line.format(trainer_line(act)), "date")
    assert story(job.await_end()) == ["failed", "out-of-memory"]


def test_a_preemption_saves_runs_no_later_line_and_keeps_the_id(me, cluster, home):
    line = f"srun bash -c '{trainer_line('save:1', 'done')}; true'"
    job = me.submit_script(TWO_NODES, line, 'echo "restart ${SLURM_RESTART_COUNT-none}" >>later')
    job.await_training(ranks=2)
    preempt(cluster)
    status = job.await_end()
    assert story(status) == ["succeeded", "preempted requeue", "none"]
    assert (len(job.marks(1, "saved")), len(set(slurm_ids(status)))) == (2, 1)
    assert (home / "later").read_text() == "restart 1\n"


@pytest.mark.native
def test_in_a_grace_time_the_script_goes_on_and_sees_that_its_step_was_stopped(me, cluster, home):
    line = f"srun bash -c '{trainer_line('train', 'done')}; true' && touch finished"
    job = me.submit_script(TWO_NODES, "#SBATCH -p grace", line, "ls finished >>seen 2>&1 || :")
    job.await_training(ranks=2)
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "preempted requeue", "none"]
    assert len(job.marks(1, "saved")) == 2
    assert ["No such file" in each for each in (home / "seen").read_text().splitlines()] == [1, 0]


def test_no_requeue_means_no_recovery(me, cluster):
    job = me.submit_script("#SBATCH --no-requeue", trainer_line("train"))
    job.await_training(ranks=1)
    preempt(cluster)
    assert (story(job.await_end()), len(job.marks(1, "saved"))) == (["failed", "preempted"], 1)


@pytest.mark.parametrize(("fault", "node"), [("kill", "n1"), ("kill", "n2"), ("cut", "n2")])
def test_a_lost_node_runs_it_again_with_no_flag(me, cluster, fault, node):
    line = f"/usr/bin/{srun('deaf', 'done')}" if fault == "cut" else srun("train", "done")
    job = me.submit_script(TWO_NODES, line, flags=[resilience("nodeTimeout", "8s")])
    job.await_training(ranks=2)
    getattr(cluster, fault)(node)
    status = job.await_end(180)
    assert story(status) == ["succeeded", "node-lost requeue", "none"]
    assert (len(set(slurm_ids(status))), node in status["attempts"][1]["nodes"]) == (1, False)


def test_every_step_ends_with_its_attempt(me, cluster):
    """The trainers themselves check that no attempt starts beside another."""
    direct = f"setsid /usr/bin/srun --overlap {trainer_line('deaf', 'done')} &"
    wait = "until [[ -e journal/trip ]]; do sleep 0.1; done"
    lines = (direct, "srun --overlap sleep 6001 &", wait, "exit $((DISPATCH_ATTEMPT == 1))")
    job = me.submit_script(TWO_NODES, *lines, flags=["--retry=non-zero-exit"])
    job.await_training(ranks=2)
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert status["attempts"][0]["detail"] == "the script on n1 exited with code 1"
    assert not is_running(cluster, "sleep 600[1]|traine[r].py")


@pytest.fixture
def ssh(me, cluster, tools):
    """Starts hpc's own sshd on each node, and returns an ssh command that may log in to them."""
    keys = me.home / "keys"
    cluster.run("mkdir", keys)
    cluster.run("ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", keys / "key")
    settings = (f"HostKey={keys}/key", f"AuthorizedKeysFile={keys}/key.pub", "StrictModes=no")
    sshd = (tools / "programs/bin/sshd", "-D", "-p2222", "-f/dev/null", "-oPidFile=none")
    client = f"ssh -p 2222 -i {keys}/key -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
    for node in ("n1", "n2", "n3"):
        cluster.start(*sshd, *(f"-o{each}" for each in settings), host=node)
        wait_for(lambda n=node: not cluster.run(*client.split(), n, "true", check=False).returncode)
    return client


def remote_trainer(*acts):
    variables = "DISPATCH_JOB_ID=$DISPATCH_JOB_ID DISPATCH_ATTEMPT=$DISPATCH_ATTEMPT RANK=0"
    return f"cd $PWD; {variables} {trainer_line(*acts)}"


@pytest.mark.native
@pytest.mark.parametrize(
    "line", ['{ssh} n2 "{trainer} &>log &"', '{ssh} hpc@n2 -T <<<"{trainer}; {trainer}" &']
)
def test_what_it_starts_through_ssh_ends_with_its_attempt(me, cluster, ssh, line):
    lines = (
        "PATH=/usr/bin:$PATH",
        f"{ssh} n3 'sleep 6002 &>/dev/null &'",
        line.format(ssh=ssh, trainer=remote_trainer("deaf")),
        "until [[ -e journal/trip && -e journal/$DISPATCH_ATTEMPT.0.started ]]; do sleep 0.1; done",
        "exit $((DISPATCH_ATTEMPT == 1))",
    )
    job = me.submit_script(TWO_NODES, *lines, flags=["--retry=non-zero-exit"])
    job.await_training(ranks=1)
    me.tell("trip")
    assert story(job.await_end()) == ["succeeded", "non-zero-exit restart", "none"]
    assert not is_running(cluster, "traine[r].py")
    # n3 is no node of the job.
    assert cluster.run("pkill", "--count", "-f", "^sleep 6002", host="n3").stdout == "2\n"


@pytest.mark.native
def test_a_trainer_behind_ssh_saves_at_a_preemption(me, cluster, ssh):
    job = me.submit_script(TWO_NODES, f'{ssh} n2 "{remote_trainer("save:1", "done")}"')
    job.await_training(ranks=1)
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "preempted requeue", "none"]
    assert len(job.marks(1, "saved")) == 1


def test_a_stall_is_caught_though_the_output_goes_to_files(me):
    talker = "for i in $(seq 24); do echo $i; sleep 0.5; done; touch talked"
    lines = (f"srun -o talk-%t bash -c '{talker}'", f"srun -o hang {trainer_line('hang', 'done')}")
    flags = ["--retry=non-zero-exit", resilience("stallAfter", "8s")]
    job = me.submit_script("[[ $DISPATCH_ATTEMPT == 1 ]] || exit 0", *lines, flags=flags)
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert ("stalled" in status["attempts"][0]["detail"], len(job.marks(1, "started"))) == (1, 1)


def test_a_rule_for_the_time_limit_warns_the_trainers_in_time(me, home):
    lines = ("#SBATCH --time=1", "trap 'touch tidied' EXIT", srun("save:1", "done"), "touch later")
    job = me.submit_script(TWO_NODES, *lines, flags=["--retry=time-limit:30"])
    wait_for(lambda: job.state.attempts[0].end, "the warning", 120)
    assert (len(job.marks(1, "saved")), (home / "tidied").exists()) == (2, True)
    assert not (home / "later").exists()
    assert story(job.await_end()) == ["succeeded", "time-limit requeue", "none"]


def test_a_trap_that_requeues_its_job_spends_the_default_budget(me):
    lines = (
        "#SBATCH --time=1 --signal=B:USR1@45",
        "trap 'scancel -s TERM $SLURM_JOB_ID; wait; scontrol requeue $SLURM_JOB_ID' USR1",
        f"{srun('save:1', 'done')} &",
        "wait",
    )
    job = me.submit_script(TWO_NODES, *lines)
    assert story(job.await_end()) == ["succeeded", "requeued requeue", "none"]
    assert (len(job.marks(1, "saved")), job.state.spent[0]) == (2, 1)


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_an_exit_0_on_the_scripts_own_warning_is_no_success(me, home, name):
    header = f"#SBATCH --time=1 --signal=SIG{name}@45"
    job = me.submit_script(TWO_NODES, header, srun("train"), "touch copied")
    assert story(job.await_end()) == ["failed", "time-limit"]
    assert [job.marks(1, "signals")[rank][0][0] for rank in (0, 1)] == [f"SIG{name}"] * 2
    assert (home / "copied").exists()


def test_signals_from_scancel_reach_the_script_and_its_tasks_once(me, cluster, home):
    lines = ("trap 'echo trapped >>traps' USR2", f"{srun('deaf')} &", "until wait; do :; done")
    job = me.submit_script(TWO_NODES, *lines)
    job.await_training(ranks=2)
    cluster.run("scancel", "--batch", "--signal=USR2", job.slurm_id)
    cluster.run("scancel", "--signal=USR1", job.slurm_id)
    wait_for(lambda: (home / "traps").exists() and len(job.marks(1, "signals")) == 2)
    me.tell("finish")
    assert story(job.await_end()) == ["succeeded", "none"]
    assert [[name for name, _ in each] for each in job.marks(1, "signals")] == [["SIGUSR1"]] * 2
    assert (home / "traps").read_text() == "trapped\n"


def test_a_cancel_lets_the_trainers_save_beside_a_trap(me, home):
    job = me.submit_script(TWO_NODES, "trap 'touch trapped' TERM", f"{srun('save:1')} &", "wait")
    job.await_training(ranks=2)
    job.run("cancel")
    me.await_empty_queue()
    assert (job.state.state, (home / "trapped").exists()) == ("cancelled", True)
    assert len(job.marks(1, "saved")) == 2


def test_an_update_restarts_it_with_new_variables(me, home):
    job = me.submit_script(TWO_NODES, 'echo "${LR-first}" >>rates', srun("train", "done"))
    job.await_training(ranks=2)
    assert job.run("exec", "--", "hostname").stdout == "n1\n"
    job.run("update", "--env", "LR=second", "--now")
    assert story(job.await_end()) == ["succeeded", "requeued restart", "none"]
    assert (home / "rates").read_text().split() == ["first", "second"]


def test_a_singleton_waits_for_every_attempt_of_its_namesake(me, home):
    header = "#SBATCH --dependency=singleton --mem=100M"
    flags = ["--retry=non-zero-exit"]
    first = me.submit_script(
        header, trainer_line("trip", "done"), "echo first >>order", flags=flags
    )
    second = me.submit_script(header, "echo second >>order")
    first.await_training(ranks=1)
    me.tell("trip")
    assert story(second.await_end()) == ["succeeded", "none"]
    assert (home / "order").read_text().split() == ["first", "first", "second"]


def test_a_node_on_which_it_fails_twice_is_left_out_of_its_next_run(me, cluster):
    crash = "srun -K sh -c 'test $SLURMD_NODENAME != n2'"
    rule = ("recovery.rules.1.on.0=non-zero-exit", "recovery.rules.1.action=requeue")
    flags = [f"--set={each}" for each in (*rule, "recovery.rules.1.budget=2")]
    status = me.submit_script(TWO_NODES, crash, flags=flags).await_end(180)
    assert [each["nodes"] for each in status["attempts"]] == [["n1", "n2"]] * 2 + [["n1", "n3"]]
    assert (status["state"], len(set(slurm_ids(status)))) == ("succeeded", 1)


def test_a_job_that_the_script_submits_is_left_alone(me, home):
    (home / "child.sbatch").write_text("#!/bin/bash\nsrun sh -c 'touch up; sleep 4; touch over'\n")
    lines = (
        "sbatch -w $SLURMD_NODENAME --mem=100M child.sbatch",
        "until ls up; do sleep 0.1; done",
    )
    job = me.submit_script("#SBATCH --mem=100M", *lines)
    assert job.await_end()["state"] == "succeeded"
    me.await_empty_queue()
    assert (home / "over").exists()


@pytest.mark.parametrize("partition", ["batch", "spot"])
def test_a_script_that_submits_itself_at_a_preemption_goes_on_once(me, cluster, home, partition):
    lines = (
        f"#SBATCH -p {partition}",
        "echo ${1-first} >>runs; [[ ! $1 ]] || exit 0",
        "SELF=$PWD/job.sbatch; trap 'sbatch $SELF next; wait; exit' TERM",
        f"{srun('train')} & wait; sleep 60 & wait",
    )
    job = me.submit_script(*lines)
    job.await_training(ranks=1)
    preempt(cluster)
    status = job.await_end()
    me.await_empty_queue()
    assert (story(status), "submitted itself" in status["reason"]) == (["failed", "preempted"], 1)
    assert (home / "runs").read_text().split() == ["first", "next"]


@pytest.mark.parametrize(
    ("named", "runs"),
    [("$0 next", "first next"), ("other.sbatch", "first first other other")],
)
def test_a_crash_is_retried_unless_the_script_has_queued_itself(me, home, named, runs):
    (home / "other.sbatch").write_text("#!/bin/bash\necho other >>runs\n")
    lines = (
        "echo ${1-first} >>runs; [[ ! $1 ]] || exit 0",
        f"PATH=/usr/bin:$PATH; sbatch --dependency=afterany:$SLURM_JOB_ID {named}",
        FAILS_ONCE,
    )
    me.submit_script(*lines, flags=["--retry=non-zero-exit"]).await_end()
    me.await_empty_queue()
    assert (home / "runs").read_text().split() == runs.split()


def test_a_pipe_that_ends_the_script_under_set_e_is_named(me):
    job = me.submit_script("set -e", f"found=$({PYTHON} -c 'exit(4)' | tail -1)", "srun true")
    assert "exit(4)' | tail -1" in job.await_end()["attempts"][0]["failure"]["lastLines"][-1]


FAILS = "srun sh -c 'echo first try; exit 3'"
FAILS_ONCE = "srun sh -c 'mkdir tried 2>/dev/null && exit 3; true'"
OWN_FAILURE = f"{FAILS} || true; {PYTHON} -c 'exit(4)'; echo over"
VERDICTS = {
    f"{FAILS}; echo over": 3,
    f"{FAILS} | tee log": 3,
    f"set +e; {FAILS}; echo over": 3,
    f"{FAILS} & wait; echo over": 3,
    f"trap 'exit 0' EXIT; set -e; {FAILS}": 3,
    f"f() {{ {FAILS}; echo inside; }}; f; srun true": 3,
    f"for seed in 1 2; do SEED=$seed {FAILS_ONCE}; done": 3,
    f"for seed in 1 2; do echo $seed >config; {FAILS_ONCE} config; done": 3,
    OWN_FAILURE: 4,
    f"{FAILS} || echo passed over": 0,
    f"if {FAILS}; then echo fine; fi": 0,
    f"{FAILS} && echo fine; echo over": 0,
    f"for try in 1 2; do {FAILS_ONCE}; done": 0,
    f"{FAILS_ONCE}\n{FAILS_ONCE}": 0,
    f"{FAILS} & tail --pid=$! -f /dev/null": 3,
    f"main() {{ {FAILS}; echo trained; }}; main || exit 1": 3,
    f"for seed in 1 2; do echo $seed >config; {FAILS_ONCE}; done": 3,
    f"train() {{ {FAILS_ONCE} | tee log; }}; train; sleep 1; echo again >&2; train": 0,
    f"{FAILS} & while kill -0 $!; do sleep 0.2; done; srun true": 0,
    f"{FAILS} & wait $! || echo passed over": 0,
    "srun sh -c 'touch up; sleep 600' & until ls up; do sleep 0.2; done": 0,
    "srun sh -c 'echo $SLURM_STEP_ID >up; sleep 600' & until [[ -s up ]]; do sleep 0.2; done; "
    "scancel $SLURM_JOB_ID.$(<up); wait": 0,
    "srun sleep 600 & sleep 1; pkill -u $USER python; kill $!; wait": 0,
}


def test_a_failed_step_fails_the_attempt_unless_it_was_tested_or_run_again(me):
    jobs = {}
    for at, lines in enumerate(VERDICTS):
        header = f"#SBATCH --mem=200M --chdir={me.directory(str(at))}"
        header += " --exclusive" if "pkill" in lines else ""
        jobs[lines] = me.submit_script(header, lines)
    codes = {lines: job.await_end()["attempts"][0]["exitCode"] for lines, job in jobs.items()}
    assert codes == VERDICTS
    failures = {lines: jobs[lines].status()["attempts"][0]["failure"] for lines in jobs}
    assert [each for each in jobs if codes[each] and failures[each]["isScript"]] == [OWN_FAILURE]
