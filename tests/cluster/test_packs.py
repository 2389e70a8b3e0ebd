"""Sweeps whose members run as steps of shared allocations, with no cron and nobody reconciling."""

import json

import pytest

from dunscaith.adapter import PACK_STEP
from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, story

# Its argument is its name. It notes its start, and then does what journal/NAME.ATTEMPT.* says.
MEMBER = r"""
import json, os, pathlib, signal, socket, sys, time
me = f"journal/{sys.argv[1]}.{os.environ['DISPATCH_ATTEMPT']}"
def told(word):
    return os.path.exists(f"{me}.{word}") or os.path.exists(f"journal/{word}")
def save(*_):
    if not told("deaf"):
        open(f"{me}.saved", "x").close()
        sys.exit()
signal.signal(signal.SIGTERM, save)
with open(f"{me}.draft", "x") as file:
    json.dump({"node": socket.gethostname(), **os.environ}, file)
os.link(f"{me}.draft", f"{me}.started")
print("hello from", sys.argv[1])
while not told("go"):
    if told("crash"):
        sys.exit(3)
    if told("eat"):
        food = b"x" * (400 << 20)
    time.sleep(0.1)
"""


def submit(me, names, *rules, pack=True, running=16, flags=(), **keys):
    (me.home / "member.py").write_text(MEMBER)
    sets = [f"--set=extensions.sweep.maxRunning={running}"]
    sets += [] if pack is None else [f"--set=extensions.sweep.pack={json.dumps(pack)}"]
    flags = [f"--sweep=x={','.join(names)}", *sets, *flags]
    keys = {"name": "fit", "timeLimit": "10m", **keys}
    return me.submit([PYTHON, "-S", "member.py", "${x}"], *rules, flags=flags, **keys)


def start_of(me, name, attempt=1):
    path = me.journal / f"{name}.{attempt}.started"
    return json.loads(wait_for(lambda: path.exists() and path.read_text(), f"{name} to start", 150))


def has_started(me, name, attempt=1):
    return (me.journal / f"{name}.{attempt}.started").exists()


def stories(me, sweep):
    members = sweep.await_end(180)["jobs"]
    return {each["params"]["x"]: story(me.job(each["id"]).status()) for each in members}


def member(me, name):
    return me.job(start_of(me, name)["DISPATCH_JOB_ID"])


def packs(sweep):
    return [each.intent.pack for each in sweep.state.packs if each.handle]


@pytest.mark.native
def test_each_member_has_its_own_gpu_memory_logs_and_cause(me):
    rules = rule("non-zero-exit", "restart", 1)
    sweep = submit(me, "abcdef", rules, running=2, gpusPerNode=1, slurm={"memory": "200M"})
    a, b = start_of(me, "a"), start_of(me, "b")
    assert a["DISPATCH_PACK_ID"] == b["DISPATCH_PACK_ID"]
    assert {a["CUDA_VISIBLE_DEVICES"], b["CUDA_VISIBLE_DEVICES"]} == {"0", "1"}
    assert a["SLURM_JOB_ID"] != b["SLURM_JOB_ID"]
    assert (a["SLURM_MEM_PER_NODE"], a["SLURM_CPUS_PER_TASK"]) == ("200", "1")
    assert (a["SLURM_JOB_GPUS"], a["SLURM_JOB_CPUS_PER_NODE"]) == (a["CUDA_VISIBLE_DEVICES"], "1")
    assert 0 < member(me, "a").status()["secondsLeft"] <= 600
    assert json.loads(me.run("status", a["DISPATCH_PACK_ID"], "--json").stdout)["id"] == sweep.id
    assert not has_started(me, "c")
    for word in ("b.1.eat", "c.1.crash", "c.2.go", "d.1.crash", "d.2.crash", "f.1.go"):
        me.tell(word)
    step = start_of(me, "e")
    assert step["CUDA_VISIBLE_DEVICES"] == b["CUDA_VISIBLE_DEVICES"]
    me.run("update", step["DISPATCH_JOB_ID"], "--now", "--env=LATER=yes")
    assert start_of(me, "e", 2)["LATER"] == "yes"
    me.run("cancel", step["DISPATCH_JOB_ID"])
    start_of(me, "f")
    me.tell("a.1.go")
    assert stories(me, sweep) == {
        "a": ["succeeded", "none"],
        "b": ["failed", "out-of-memory"],
        "c": ["succeeded", "non-zero-exit restart", "none"],
        "d": ["escalated", "non-zero-exit restart", "non-zero-exit escalate"],
        "e": ["cancelled", "requeued restart", "cancelled"],
        "f": ["succeeded", "none"],
    }
    assert {path.name for path in me.journal.glob("*.saved")} == {"e.1.saved", "e.2.saved"}
    assert member(me, "f").run("logs").stdout == "hello from f\n"
    assert len(packs(sweep)) == 1
    assert len(json.loads(me.run("report", "--json").stdout)["jobs"]) == 6
    me.await_empty_queue()
    me.tell("go")
    sweep.run("resubmit", "--failed", "--set=extensions.slurm.memory=600M")
    assert sweep.await_end()["state"] == "succeeded"
    assert start_of(me, "b", 2)["SLURM_MEM_PER_NODE"] == "600"
    assert not has_started(me, "a", 2)


def test_a_preemption_and_a_lost_node_are_charged_to_the_members_that_they_struck(me, cluster):
    rules = rule("preempted node-lost", "resubmit", 1)
    keys = {"gpusPerNode": 1, "slurm": {"partition": "spot"}, "resilience": {"nodeTimeout": "5s"}}
    sweep = submit(me, "abcdefg", rules, running=6, **keys)
    nodes = {name: start_of(me, name)["node"] for name in "abcdef"}
    preempted, lost, spared = ([n for n in nodes if nodes[n] == at] for at in ("n1", "n2", "n3"))
    cluster.run("sbatch", "-purgent", "-wn1", "--exclusive", "--wrap=true")
    wait_for(lambda: all((me.journal / f"{name}.1.saved").exists() for name in preempted))
    cluster.kill("n2")
    for name in preempted:
        start_of(me, name, 2)
    me.tell("go")
    assert stories(me, sweep) == {
        **{name: ["succeeded", "preempted resubmit", "none"] for name in preempted},
        **{name: ["succeeded", "node-lost resubmit", "none"] for name in lost},
        **{name: ["succeeded", "none"] for name in (*spared, "g")},
    }
    me.await_empty_queue()


def test_a_member_has_its_own_time_limit_and_waits_for_a_pack_with_time_and_no_drain(me, cluster):
    drained = submit(me, "xy", running=1, slurm={"exclusive": True})
    node = start_of(me, "x")["node"]
    cluster.admin("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=repair")
    sweep = submit(me, "abcd", running=2, timeLimit="1m")
    pack = start_of(me, "a")["DISPATCH_PACK_ID"]
    start_of(me, "b")
    me.tell("b.1.deaf")
    # The pack then outlasts these two, and could not see two more to their limits.
    cluster.admin("scontrol", "update", f"JobId={pack}", "EndTime=now+100")
    for name in "cd":
        assert start_of(me, name)["DISPATCH_PACK_ID"] != pack
    me.tell("go")
    timed_out, done = ["failed", "time-limit"], ["succeeded", "none"]
    assert stories(me, sweep) == {"a": timed_out, "b": timed_out, "c": done, "d": done}
    assert [path.name for path in me.journal.glob("*.saved")] == ["a.1.saved"]
    assert stories(me, drained) == {"x": done, "y": done}
    assert start_of(me, "y")["node"] != node
    me.await_empty_queue()


def test_a_hold_frees_the_nodes_and_an_administrators_cancel_is_not_undone(me, cluster):
    sweep = submit(me, "abcd", running=1)
    start_of(me, "a")
    sweep.run("hold")
    me.tell("a.1.go")
    me.await_empty_queue()
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    sweep.run("release")
    [pack] = [each for each in me.queue("%i,%j") if ".pack." in each]
    assert (
        f"Pack:    job {pack.partition(',')[0]}, for 1 at a time, is pending"
        in sweep.run("status").stdout
    )
    assert "room in a pack" in me.job(sweep.status()["jobs"][1]["id"]).status()["reason"]
    cluster.admin("scancel", pack.partition(",")[0])
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    assert sweep.await_end()["state"] == "escalated"
    assert not has_started(me, "b")
    sweep.run("resubmit", "--failed")
    start_of(me, "b", 2)
    sweep.run("cancel")
    wait_for((me.journal / "b.2.saved").exists)
    me.await_empty_queue()
    assert not has_started(me, "c")


@pytest.mark.site(profile="one-job")
@pytest.mark.parametrize("victim", ["n1", "n2"])
def test_on_a_one_job_site_one_pack_has_several_nodes_and_outlives_any(me, cluster, victim):
    keys = {"gpusPerNode": 1, "resilience": {"nodeTimeout": "5s"}}
    sweep = submit(me, "abcde", rule("node-lost", "resubmit", 1), pack=None, running=4, **keys)
    nodes = {name: start_of(me, name)["node"] for name in "abcd"}
    assert sorted(nodes.values()) == ["n1", "n1", "n2", "n2"]
    assert len(me.queue()) == 1
    cluster.kill(victim)
    wait_for(lambda: me.queue("%D") == ["1"], "Slurm to take the node out")
    me.tell("go")
    struck, spared = ["succeeded", "node-lost resubmit", "none"], ["succeeded", "none"]
    expected = {name: struck if nodes.get(name) == victim else spared for name in "abcde"}
    assert stories(me, sweep) == expected
    me.await_empty_queue()


@pytest.mark.site(profile="one-job")
def test_a_pack_that_loses_its_process_on_a_node_makes_way_for_another(me, cluster):
    sweep = submit(me, "abcde", rule("node-lost", "resubmit", 1), running=4, gpusPerNode=1)
    starts = {name: start_of(me, name) for name in "abcd"}
    pack = starts["a"]["DISPATCH_PACK_ID"]
    steps = cluster.run("squeue", "--steps", "--noheader", "--format=%j %i").stdout
    cluster.run("scancel", "--signal=KILL", dict(map(str.split, steps.splitlines()))[PACK_STEP])
    wait_for(lambda: sweep.state.closed_packs, "the pack to take no more members")
    me.tell("go")
    assert start_of(me, "e")["DISPATCH_PACK_ID"] != pack
    assert sweep.await_end(180)["state"] == "succeeded"
    me.await_empty_queue()


@pytest.mark.site(profile="whole-nodes")
def test_on_whole_nodes_an_unedited_array_script_is_packed(me):
    (me.home / "member.py").write_text(MEMBER)
    lines = ["#SBATCH --array=0-3%2", "#SBATCH --gres=gpu:1", "#SBATCH --mem-per-cpu=300"]
    lines += ["#SBATCH -c 2", "#SBATCH -t 5", "#SBATCH -o out-%j"]
    sweep = me.submit_script(*lines, f"srun {PYTHON} -S member.py $SLURM_ARRAY_TASK_ID")
    starts = [start_of(me, name) for name in "01"]
    assert len({each["DISPATCH_PACK_ID"] for each in starts}) == 1
    assert {each["CUDA_VISIBLE_DEVICES"] for each in starts} == {"0", "1"}
    for each in starts:
        names = ("SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_NODE", "SLURM_NTASKS", "SLURM_PROCID")
        assert [each[name] for name in names] == ["2", "600", "1", "0"]
    me.tell("1.1.crash")
    start_of(me, "2")
    me.tell("go")
    states = [each["state"] for each in sweep.await_end()["jobs"]]
    assert states == ["succeeded", "failed", "succeeded", "succeeded"]
    outputs = sorted(path.read_text() for path in me.home.glob("out-*"))
    assert outputs == [f"hello from {name}\n" for name in "0123"]
    me.await_empty_queue()
    me.write(["true", "${x}"])
    dry_run = me.run("submit", "job.json", "--sweep=x=a,b", "--dry-run")
    assert ".pack." in dry_run.stdout
    unpacked = submit(me, "ab", pack=False)
    assert unpacked.await_end()["state"] == "succeeded"
    assert not packs(unpacked)


@pytest.mark.native
@pytest.mark.site(profile="whole-nodes", conf=["DefMemPerCPU=150"])
def test_a_member_that_outgrows_a_share_that_it_never_asked_for_gets_the_whole_node(me):
    sweep = submit(me, "ab", pack=None, gpusPerNode=1)
    assert [start_of(me, name)["SLURM_MEM_PER_NODE"] for name in "ab"] == ["300", "300"]
    me.tell("b.1.eat")
    assert start_of(me, "b", 2)["SLURM_MEM_PER_NODE"] == "600"
    me.tell("go")
    again = ["succeeded", "out-of-memory resubmit", "none"]
    assert stories(me, sweep) == {"a": ["succeeded", "none"], "b": again}
    me.await_empty_queue()


STOPS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGUSR1, lambda *_: print("warned", subprocess.getoutput("srun echo nested")))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
time.sleep(600)
"""


@pytest.mark.native
def test_a_packed_scripts_srun_gets_the_signals_of_a_step(me, cluster):
    (me.home / "stops.py").write_text(STOPS)
    lines = ["#SBATCH --array=0-1 -p grace -t 2 --signal=USR1@115 -o out-%a --no-requeue"]
    lines += [f"srun {PYTHON} -uS stops.py", "echo after srun"]
    sweep = me.submit_script(*lines, flags=["--set=extensions.sweep.pack=true"])
    outputs = [me.home / f"out-{index}" for index in "01"]
    wait_for(lambda: all(each.exists() and "warned" in each.read_text() for each in outputs))
    sweep.run("hold")
    cluster.run("sbatch", "-purgent", "-N3", "--exclusive", "--wrap=true")
    wait_for(lambda: all("after srun" in each.read_text() for each in outputs))
    assert {each.read_text() for each in outputs} == {"warned nested\nsaved\nafter srun\n"}
    first = me.job(sweep.status()["jobs"][0]["id"])
    assert wait_for(lambda: first.state.attempts[0].end).ending.cause == "preempted"
    sweep.run("cancel")


def test_a_pack_that_cannot_launch_fails_its_members_and_what_cannot_be_packed_is_refused(me):
    python = me.home / "python"
    python.write_text(
        f'#!/bin/sh\n[ -z "$SLURM_JOB_ID" ] || [ "$5" != pack ] || exit 1\nexec {PYTHON} "$@"\n'
    )
    python.chmod(0o755)
    me.configure(python=str(python))
    assert stories(me, submit(me, "ab")) == {x: ["failed", "launch-failed"] for x in "ab"}
    me.write(["true", "${x}"], nodes=2)
    refused = me.run(
        "submit", "job.json", "--sweep=x=a,b", "--set=extensions.sweep.pack=true", check=False
    )
    assert refused.returncode == 2
    assert "cannot run in a pack: it has several nodes" in refused.stderr


def test_members_share_prepared_files_until_the_last_has_ended(me):
    staged, copy = me.home / "staged", f"echo >>{me.home}/prepared"
    launch = {"prepareNode": [f"touch {staged}", copy], "cleanUpNode": [f"rm {staged}"]}
    sweep = submit(me, "ab", launch=launch)
    start_of(me, "b")
    me.tell("a.1.go")
    member(me, "a").await_end()
    assert staged.exists()
    me.tell("go")
    assert sweep.await_end()["state"] == "succeeded"
    assert not staged.exists()
    assert (me.home / "prepared").read_text() == "\n"


def test_a_member_whose_step_finds_no_room_goes_to_another_pack(me):
    # The site's srun has another step take the pack's only GPU, just before the second member's.
    taker = '$real --exact -n1 --gres=gpu:1 sh -c "touch $home/taken; sleep 600" &>/dev/null &'
    take = f"{taker} until [ -e $home/taken ]; do sleep 0.1; done"
    shell = me.wrap("srun", f'[[ $* != *member-1.attempt-1* ]] || {{ {take}; }}\nexec $real "$@"')
    sweep = submit(me, "ab", running=1, gpusPerNode=1, shell=shell)
    pack = start_of(me, "a")["DISPATCH_PACK_ID"]
    me.tell("go")
    assert start_of(me, "b", 2)["DISPATCH_PACK_ID"] != pack
    assert stories(me, sweep)["b"] == ["succeeded", "requeued requeue", "none"]
