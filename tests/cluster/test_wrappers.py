"""Whatever stands above or below a trainer, it gets one stop signal, and the time to save."""

import textwrap

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, story, trainer, trainer_line
from tests.cluster.test_causes import preempt

# Without cgroups Slurm itself signals every process at a preemption.
pytestmark = [
    pytest.mark.native,
    pytest.mark.site(
        conf=["PartitionName=spot Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=40"]
    ),
]
SPOT = {"partition": "spot"}
TRAIN = trainer_line("save:2")
CHILD = f"subprocess.Popen({trainer('save:2')})"
FILTER = "import signal, sys; signal.signal(15, lambda *_: exit()); print(*sys.stdin)"


def bash(script):
    return ["bash", "-c", script]


def python(code):
    return [PYTHON, "-c", f"import os, signal, subprocess, sys, time\n{textwrap.dedent(code)}"]


def stopped(me, command, stop_signal="SIGTERM", **keys):
    """The job, once it has been preempted and has ended."""
    job = me.submit(command, slurm=SPOT, resilience={"stopSignal": stop_signal}, **keys)
    job.await_training()
    preempt(me.cluster)
    status = job.await_end()
    assert story(status) == ["failed", "preempted"]
    assert (status["attempts"][0]["failure"], status["attempts"][0]["exitCode"]) == (None, None)
    return job


def saved_on_one_signal(job, name="SIGTERM", ranks=1):
    signals = [job.stop_signals(1, rank) for rank in range(len(job.marks(1, "signals")))]
    return (signals, len(job.marks(1, "saved"))) == ([[name]] * ranks, ranks)


# Each of these must have written `after`, and only once the trainer had said "saving".
AFTERWARDS = {
    "tee": bash(f"{TRAIN} 2>&1 | tee after"),
    "a filter with a handler": bash(f"{TRAIN} | {PYTHON} -c '{FILTER}' >after"),
    "process substitution": bash(f"{TRAIN} > >(tee after) 2>&1"),
    "an EXIT trap": bash(f"trap 'cp log after' EXIT; {TRAIN} >log"),
    "a trap of both": bash(f"trap 'cp log after' EXIT TERM; {TRAIN} >log"),
    "a trap that only leaves": bash(f"trap 'cp log after; exit' TERM; {TRAIN} >log & wait"),
    "a trap that forwards": [
        "sh",
        "-c",
        f"trap 'kill $!; cp log after' TERM; {TRAIN} >log & wait; :",
    ],
    "a later line": bash(f"{TRAIN} >log; sleep 2; cp log after"),
    "a step of its own": bash(f"srun {TRAIN} >log; cp log after"),
    "timeout around a pipe": ["timeout", "1h", *bash(f"{TRAIN} | tee after")],
    "a launcher that relays": python(f"""
        child = subprocess.Popen({trainer("save:2")}, stdout=subprocess.PIPE)
        open("after", "wb").writelines(child.stdout)
    """),
}


@pytest.mark.parametrize("command", AFTERWARDS.values(), ids=AFTERWARDS)
def test_what_stands_around_the_trainer_outlasts_its_save(me, home, command):
    assert saved_on_one_signal(stopped(me, command))
    assert "saving" in (home / "after").read_text()


LAUNCHERS = {
    "timeout": (["timeout", "1h", *trainer("save:2")], "SIGUSR1"),
    "several": (["nice", "flock", "lock", "xargs", "timeout", "1h", *trainer("save:2")], "SIGTERM"),
    "no handler": (python(f"sys.exit({CHILD}.wait())"), "SIGTERM"),
    "forwards and leaves": (
        python(f"""
            child = {CHILD}
            signal.signal(15, lambda *_: (child.terminate(), os._exit(0)))
            while child.poll() is None:
                time.sleep(0.01)
        """),
        "SIGTERM",
    ),
    "forwards and kills": (
        python(f"""
            child = {CHILD}
            signal.signal(15, lambda *_: (child.terminate(), time.sleep(0.5), child.kill()))
            child.wait()
        """),
        "SIGTERM",
    ),
    "retries until told": (
        bash(f"trap 'told=yes' TERM; while [[ ! $told ]]; do {TRAIN}; done"),
        "SIGTERM",
    ),
}


@pytest.mark.parametrize(("command", "name"), LAUNCHERS.values(), ids=LAUNCHERS)
def test_a_launcher_neither_swallows_nor_repeats_the_signal(me, command, name):
    assert saved_on_one_signal(stopped(me, command, name), name)


def test_a_wrapper_gets_the_signal_that_only_it_has_a_handler_for(me):
    command = bash(f"trap 'kill -USR1 $!' USR2; {TRAIN} & wait; wait")
    assert saved_on_one_signal(stopped(me, command, "SIGUSR2"), "SIGUSR1")


SPAWN = """
import os, signal, sys, torch.multiprocessing
if "handler" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: None)
def train(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    import trainer
    trainer.main("save:2")
if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.parametrize("parent", ["plain", "handler"])
def test_spawned_workers_each_get_it(me, home, parent):
    (home / "spawn.py").write_text(SPAWN)
    job = me.submit([PYTHON, "spawn.py", parent], slurm=SPOT | {"memory": "2G"})
    wait_for(lambda: len(job.marks(1, "started")) == 2, timeout=180)
    preempt(me.cluster)
    assert story(job.await_end()) == ["failed", "preempted"]
    assert saved_on_one_signal(job, ranks=2)


FAMILY = """
import multiprocessing, signal, subprocess, sys, torch, trainer
HELPER = "import signal, time; signal.signal(15, lambda *_: exit(1)); print(); time.sleep(600)"
if __name__ == "__main__":
    signal.signal(signal.SIGTERM, trainer.on_signal)
    helper = subprocess.Popen([sys.executable, "-c", HELPER], stdout=subprocess.PIPE)
    helper.stdout.readline()
    workers = {'num_workers': 1, 'multiprocessing_context': sys.argv[1]}
    batches = iter(torch.utils.data.DataLoader(range(99), **workers))
    next(batches)
    trainer.main("save:2")
    assert (helper.poll(), len(list(batches))) == (None, 98)
    helper.kill()
    print("all were alive")
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_trainers_own_children_get_none(me, home, start_method):
    (home / "family.py").write_text(FAMILY)
    job = stopped(me, [PYTHON, "family.py", start_method])
    assert saved_on_one_signal(job)
    assert "all were alive" in job.run("logs").stdout


def test_a_script_that_starts_torchrun_behind_a_pipe(me, home):
    command = bash("trap 'echo >>told' USR1; torchrun trainer.py save:2 2>&1 | tee after")
    job = me.submit(command, nodes=2, slurm=SPOT, resilience={"stopSignal": "SIGUSR1"})
    job.await_training(timeout=180)
    preempt(me.cluster)
    assert story(job.await_end()) == ["failed", "preempted"]
    assert saved_on_one_signal(job, "SIGUSR1", ranks=2)
    assert (home / "told").read_text() == "\n\n"


def test_a_rank_that_dies_of_the_signal_does_not_cut_anothers_save_short(me):
    # The save outlasts KillWait, which is all that srun would leave after a bad exit.
    command = bash(f"[ $RANK = 0 ] && exec {trainer_line('save:12')}; exec {trainer_line('stock')}")
    assert saved_on_one_signal(stopped(me, command, nodes=2))


@pytest.mark.parametrize("launch", [None, {"launcher": "torchrun"}], ids=["plain", "torchrun"])
def test_a_crash_in_the_save_is_shown_and_blames_no_node(me, cluster, launch):
    rules = rule("preempted", "resubmit")
    job = me.submit(trainer("spill"), rules, slurm=SPOT, launch=launch)
    for attempt in (1, 2, 3):
        job.await_training(attempt, timeout=180)
        preempt(cluster)
    status = job.await_end()
    assert story(status) == ["escalated", *["preempted resubmit"] * 2, "preempted escalate"]
    for attempt in status["attempts"]:
        assert (attempt["exitCode"], attempt["nodes"]) == (1, ["n1"])
        assert "No space left on device" in attempt["failure"]["lastLines"][-1]
    screen = job.run("status").stdout
    assert "First failure of attempt 3: rank 0 on n1, exit code 1" in screen


@pytest.mark.parametrize("in_image", [False, True], ids=["host", "image"])
def test_with_no_signal_the_stop_file_says_it(me, home, request, in_image):
    script = 'trap "echo signalled" TERM; touch up; until [ -e $DISPATCH_STOP_FILE ]; do :; done'
    launch = request.getfixturevalue("images") and {"image": "small"} if in_image else None
    keys = {"slurm": SPOT, "resilience": {"stopSignal": "none"}, "launch": launch}
    job = me.submit(["sh", "-c", f"{script}; sleep 1; echo saved"], **keys)
    wait_for((home / "up").exists)
    assert not job.record.paths.attempt(1).stop_file.exists()
    preempt(me.cluster)
    assert story(job.await_end()) == ["failed", "preempted"]
    assert job.run("logs").stdout == "saved\n"
    assert job.record.format == 2


def test_torchruns_workers_can_go_by_the_stop_file(me):
    job = stopped(me, ["torchrun", "trainer.py", "poll"], "none", procsPerNode=2)
    assert len(job.marks(1, "saved")) == 2


@pytest.mark.parametrize("act", ["save:3", "stock", "deaf"])
def test_status_says_when_a_stop_saved_nothing(me, home, act):
    """In this partition there is no grace, so the end is recorded before a slow save begins."""
    (me.directory("saves") / "weights").write_text("old")
    (home / "saves/weights").chmod(0o666)
    job = me.submit(trainer(act), checkpoint=str(home / "saves"))
    job.await_training()
    preempt(me.cluster)
    job.await_end()
    me.await_empty_queue()
    screen, saved = " ".join(job.run("status").stdout.split()), bool(job.marks(1, "saved"))
    assert saved == (act == "save:3")
    assert ("did not save" in screen, "dunscaith.callbacks" in screen) == (not saved, not saved)
    assert ("did not save" in job.status()["attempts"][0]["warning"]) == (not saved)
