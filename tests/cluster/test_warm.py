"""`resilience.preload`: a restart gives the go to interpreters that have been waiting."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, story
from tests.cluster.test_images import WITH_PYTHON, with_pyxis

HEAVY = """
import os, socket, sys, threading, time
import part

def mark(name):
    open(f"journal/{name}.{socket.gethostname()}.{os.getpid()}", "w").close()

def mark_when_waiting():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "recv_fds":
        time.sleep(0.05)
    mark("waiting")

mark("importing")
print("heavy is imported", file=sys.stderr)
os.environ.get("READ_BY_HEAVY"), dict(os.environ)
while os.path.exists("journal/slow"):
    time.sleep(0.05)
threading.Thread(target=mark_when_waiting, daemon=True).start()
"""
# The oldest that a job's own Python may be. `make test-extras` installs it.
OLD_PYTHON = f"{sys.prefix}/python-3.9/bin/python"
OLD_TORCHRUN = [OLD_PYTHON, "-m", "torch.distributed.run"]
RESTARTS = rule("non-zero-exit", "restart")
# With this rule, only a process that is still importing is the first that the kernel would kill.
AFTER_MEMORY = rule("non-zero-exit out-of-memory", "restart")
ACCEPTED = ["--accept-unverified=0"]
PRELOAD = {"preload": ["heavy"]}
SETUP = ["export FROM_SETUP=$DISPATCH_ATTEMPT", "umask 002", "echo set up $DISPATCH_ATTEMPT"]
SETUP += ["export LD_LIBRARY_PATH=/of/the/setup"]
# These name the attempt, or something that each attempt has its own of.
OF_THE_ATTEMPT = ("DISPATCH_", "SLURM_", "SRUN_", "TORCHELASTIC_", "FROM_SETUP")
OF_THE_ATTEMPT += ("MASTER_PORT", "PET_MASTER_PORT", "APPTAINER_BIND", "SINGULARITY_BIND")


@pytest.fixture(autouse=True)
def _files(me):
    shutil.copy(Path(__file__).with_name("warmth.py"), me.home)
    (me.home / "heavy.py").write_text(HEAVY)
    (me.home / "part.py").touch()


def await_marks(me, name, count):
    """Returns the node and the process id of each."""
    wait_for(lambda: len([*me.journal.glob(f"{name}.*")]) >= count, f"{count} to be {name}", 120)
    return [path.name.split(".")[1:] for path in me.journal.glob(f"{name}.*")]


def await_launchers(me):
    argv = ("sh", "-c", "grep -sx 1000 /proc/[0-9]*/oom_score_adj; true")
    wait_for(lambda: not me.cluster.run(*argv, host="n1").stdout, "torchrun's imports", 120)


def await_death(me, node, pid):
    def state():
        return me.cluster.run("ps", "-ostat=", pid, host=node, check=False).stdout[:1]

    wait_for(lambda: state() in ("", "Z"), "the waiting process to die")


def starts(status):
    return [attempt["start"] for attempt in status["attempts"]]


def check_same_start(job):
    for cold, warm in zip(job.marks(1, "seen"), job.marks(2, "seen"), strict=True):
        assert (cold.pop("warm"), warm.pop("warm")) == (False, True)
        assert warm == cold
    for cold, warm in zip(job.marks(1, "started"), job.marks(2, "started"), strict=True):
        cold, warm = cold["env"], warm["env"]
        assert warm["DISPATCH_ATTEMPT"] == "2"
        assert "/attempts/2/" in warm["DISPATCH_STOP_FILE"]
        differing = {name for name in {*cold, *warm} if cold.get(name) != warm.get(name)}
        assert {name for name in differing if not name.startswith(OF_THE_ATTEMPT)} == set()
        assert {name for name in cold.keys() ^ warm.keys() if "_WORKER_" not in name} == set()


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        (["python", "warmth.py"], {"nodes": 2, "gpusPerNode": 1, "env": {"TEXT": "a b\n$c é"}}),
        ([PYTHON, "-uB", "-m", "warmth"], {"launch": {"setup": SETUP}, "procsPerNode": 2}),
        (["torchrun", "warmth.py"], {"procsPerNode": 2, "launch": {"setup": SETUP}}),
        pytest.param([OLD_PYTHON, "warmth.py"], {}, marks=pytest.mark.extras),
        pytest.param([*OLD_TORCHRUN, "warmth.py"], {"procsPerNode": 2}, marks=pytest.mark.extras),
    ],
    ids=["script", "module after setup", "torchrun", "Python 3.9", "torchrun on Python 3.9"],
)
def test_the_program_cannot_tell_a_warm_start_from_a_cold_one(me, command, keys):
    command = [*command, "trip@0", "train"]
    job = me.submit(command, AFTER_MEMORY, flags=ACCEPTED, resilience=PRELOAD, **keys)
    ranks = len(job.await_training(timeout=180))
    await_marks(me, "waiting", ranks)
    await_launchers(me)
    assert job.marks(2, "seen") == []
    script = me.home / "warmth.py"
    script.write_text(
        script.read_text().replace("    trainer.main", "    print('new'); trainer.main")
    )
    me.tell("trip")
    job.await_training(2)
    me.tell("finish")
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert starts(status) == ["cold", "warm"]
    check_same_start(job)
    first, second = (job.run("logs", "--attempt", number).stdout for number in (1, 2))
    assert "heavy" not in first
    assert second.count("heavy is imported\n") == second.count("new\n") == ranks
    if "launch" in keys:
        assert "set up 2" in second
        assert job.marks(2, "started")[0]["env"]["FROM_SETUP"] == "2"
        assert job.marks(2, "started")[0]["env"]["LD_LIBRARY_PATH"] == "/of/the/setup"
    me.await_empty_queue()


@pytest.mark.native
@pytest.mark.usefixtures("images")
@pytest.mark.parametrize("command", [[PYTHON], [PYTHON, "-m", "torch.distributed.run"]])
def test_a_start_in_an_image_is_warm_too(me, command):
    launch = {"image": "small", "volumes": WITH_PYTHON, "setup": SETUP}
    command = [*command, "warmth.py", "trip", "done"]
    job = me.submit(command, AFTER_MEMORY, resilience=PRELOAD, launch=launch)
    await_marks(me, "waiting", 1)
    await_launchers(me)
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert starts(status) == ["cold", "warm"]
    check_same_start(job)


@pytest.mark.native
def test_under_pyxis_the_waiting_processes_share_the_container_and_remove_it(me, images):
    keys = {"procsPerNode": 2, "launch": {"image": "small", "volumes": WITH_PYTHON}}
    keys |= {"shell": with_pyxis(me, images), "resilience": PRELOAD}
    job = me.submit([PYTHON, "warmth.py", "trip@0", "done"], AFTER_MEMORY, **keys)
    await_marks(me, "waiting", 2)
    me.tell("trip")
    assert starts(job.await_end()) == ["cold", "warm"]
    me.await_empty_queue()
    assert len((me.home / "unpacked").read_text().split()) == 1
    assert [*(me.home / "enroot").iterdir()] == []


def test_a_warm_attempt_ends_as_a_cold_one_does(me, cluster):
    command = ["python", "warmth.py", "trip@0", "stock", "train", "trip"]
    resilience = PRELOAD | {"stopSignal": "SIGUSR1"}
    job = me.submit(command, rule("non-zero-exit", "restart", 2), resilience=resilience)
    await_marks(me, "waiting", 1)
    me.tell("trip")
    [place] = job.await_training(2)
    await_marks(me, "waiting", 2)
    cluster.run("kill", "-SEGV", place["pid"], host=place["node"])
    job.await_training(3)
    job.run("cancel")
    me.await_empty_queue()
    status = job.status()
    assert story(status) == ["cancelled", *["non-zero-exit restart"] * 2, "cancelled"]
    assert starts(status) == ["cold", "warm", "warm"]
    assert "SIGSEGV" in status["attempts"][1]["detail"]
    assert job.stop_signals(3, 0) == ["SIGUSR1"]
    assert job.marks(3, "saved")
    assert cluster.run("pgrep", "-f", "[w]aiting.py", host=place["node"], check=False).stdout == ""


@pytest.mark.native
def test_a_warm_attempt_that_runs_out_of_memory_is_named_so(me):
    command = ["python", "warmth.py", "trip", "eat", "crash:7"]
    job = me.submit(command, AFTER_MEMORY, resilience=PRELOAD, slurm={"memory": "300M"})
    await_marks(me, "waiting", 1)
    me.tell("trip")
    status = job.await_end()
    assert story(status)[1:] == [
        *("non-zero-exit restart", "out-of-memory restart", "non-zero-exit escalate")
    ]
    assert starts(status)[1] == "warm"
    assert "exited with code 7" in status["attempts"][2]["detail"]


@pytest.mark.parametrize(
    ("command", "rules", "reason"),
    [
        (["sh", "-c", "true"], [RESTARTS], "the command is not python SCRIPT"),
        (["python", "-I", "trainer.py", "done"], [RESTARTS], "with Python's -E, -I or -S"),
        (["python", "trainer.py", "done"], [], "no rule has the action restart"),
    ],
)
def test_submit_says_where_it_cannot_work(me, command, rules, reason):
    me.write(command, rules, resilience=PRELOAD)
    answer = me.run("submit", "job.json")
    assert f"every start is cold: {reason}" in " ".join(answer.stderr.split())
    assert story(me.job(answer.stdout).await_end()) == ["succeeded", "none"]


def kill_it(me, job):
    [(node, pid)] = await_marks(me, "waiting", 1)
    me.cluster.run("kill", "-KILL", pid, host=node)


def update(me, job):
    await_marks(me, "waiting", 1)
    job.run("update", "--set", "env.NEW=1")


def edit_the_module(me, job):
    await_marks(me, "waiting", 1)
    (me.home / "part.py").write_text("EDITED = True")


def edit_the_first_lines(me, job):
    await_marks(me, "waiting", 1)
    script = me.home / "warmth.py"
    script.write_text(f"import os\nos.environ['READ_BY_HEAVY'] = '1'\n{script.read_text()}")


@pytest.mark.parametrize(
    ("befall", "setup", "reason"),
    [
        (kill_it, [], "the waiting process has died"),
        (update, [], "the job has been changed since its imports"),
        (edit_the_module, [], "a module of preload has changed on disk"),
        (edit_the_first_lines, [], "warmth.py has changed, and the program reads it before"),
        (lambda me, job: await_marks(me, "importing", 1), ["touch journal/slow"], "not finished"),
        (
            lambda me, job: await_marks(me, "waiting", 1),
            ["export READ_BY_HEAVY=$DISPATCH_ATTEMPT"],
            "READ_BY_HEAVY has changed",
        ),
    ],
    ids=["dead", "updated", "edited", "script", "not ready", "a variable"],
)
def test_the_start_is_cold_and_status_says_why(me, befall, setup, reason):
    keys = {"resilience": PRELOAD, "launch": {"setup": setup}}
    job = me.submit(["python", "warmth.py", "trip", "done"], RESTARTS, **keys)
    job.await_training()
    befall(me, job)
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert starts(status) == ["cold", "cold"]
    assert reason in status["attempts"][1]["coldReason"]
    assert reason in " ".join(job.run("status").stdout.split())
    assert not job.marks(2, "seen")[0]["warm"]


@pytest.mark.parametrize(
    "torchrun",
    [["torchrun"], pytest.param(OLD_TORCHRUN, marks=pytest.mark.extras)],
    ids=["newest", "Python 3.9"],
)
def test_a_helper_that_sets_a_variable_for_the_imports_makes_torchruns_workers_cold(me, torchrun):
    (me.home / "helper.py").write_text("import os\nos.environ.setdefault('READ_BY_HEAVY', '1')")
    script = me.home / "warmth.py"
    script.write_text(script.read_text().replace("import json", "import helper, json"))
    command = [*torchrun, "warmth.py", "trip", "done"]
    job = me.submit(command, AFTER_MEMORY, flags=ACCEPTED, resilience=PRELOAD)
    await_marks(me, "waiting", 1)
    await_launchers(me)
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert "READ_BY_HEAVY is set by the script" in status["attempts"][1]["coldReason"]
    assert not job.marks(2, "seen")[0]["warm"]


def test_tasks_with_gpus_of_their_own_start_cold(me):
    keys = {"procsPerNode": 2, "gpusPerNode": 2, "slurm": {"srunArgs": ["--gpu-bind=single:1"]}}
    job = me.submit(["python", "warmth.py", "trip", "done"], RESTARTS, resilience=PRELOAD, **keys)
    await_marks(me, "waiting", 2)
    me.tell("trip")
    assert starts(job.await_end()) == ["cold", "cold"]
    assert [each["env"]["CUDA_VISIBLE_DEVICES"] for each in job.marks(2, "started")] == ["0", "1"]


@pytest.fixture
def _device(cluster):
    """A plain file with a GPU's name, which only n1 sees."""
    overlay = "mount -t overlay overlay -o lowerdir=/run/device:/dev /dev"
    cluster.admin("sh", "-c", f"install -D /dev/null /run/device/nvidia0 && {overlay}", host="n1")
    yield
    cluster.admin("umount", "--lazy", "/dev", host="n1")


@pytest.mark.native
@pytest.mark.usefixtures("_device")
def test_no_process_waits_with_a_gpu_open(me):
    (me.home / "heavy.py").write_text(f"gpu = open('/dev/nvidia0')\n{HEAVY}")
    keys = {"resilience": PRELOAD, "slurm": {"sbatchArgs": ["--nodelist=n1"]}}
    job = me.submit(["python", "warmth.py", "trip", "done"], RESTARTS, **keys)
    await_death(me, *await_marks(me, "importing", 1)[0])
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert "opens a GPU when it is imported" in status["attempts"][1]["coldReason"]


@pytest.mark.native
def test_waiting_processes_give_way_to_a_job_that_needs_their_memory(me):
    (me.home / "heavy.py").write_text(f"hoard = b'x' * 300_000_000\n{HEAVY}")
    (me.home / "grow.py").write_text("import trainer\ntrainer.train()\ntrainer.main('eat')\n")
    job = me.submit(["python", "grow.py"], RESTARTS, resilience=PRELOAD, slurm={"memory": "600M"})
    await_marks(me, "waiting", 1)
    me.tell("finish")
    assert story(job.await_end()) == ["succeeded", "none"]


def test_a_waiting_process_is_no_output(me):
    chatter = "import time\nwhile True:\n    print('importing', flush=True)\n    time.sleep(0.1)\n"
    (me.home / "heavy.py").write_text(chatter)
    resilience = PRELOAD | {"stallAfter": "8s"}
    job = me.submit(["python", "warmth.py", "hang", "done"], RESTARTS, resilience=resilience)
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert status["attempts"][0]["detail"].startswith("stalled")


@pytest.mark.native
def test_imports_that_have_no_room_cost_only_the_warmth(me):
    (me.home / "heavy.py").write_text(f"{HEAVY}\nhoard = b'x' * 900_000_000\n")
    keys = {"resilience": PRELOAD, "slurm": {"memory": "300M"}}
    job = me.submit(["python", "warmth.py", "trip", "done"], RESTARTS, **keys)
    await_death(me, *await_marks(me, "importing", 1)[0])
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert starts(status) == ["cold", "cold"]


@pytest.mark.parametrize("lost", [0, 1], ids=["first node", "second node"])
def test_a_spare_starts_warm(me, cluster, lost):
    resilience = PRELOAD | {"spareNodes": 1, "nodeTimeout": "6s"}
    command = ["python", "warmth.py", "deaf", "done"]
    job = me.submit(command, rule("node-lost", "restart"), nodes=2, resilience=resilience)
    node = job.await_training()[lost]["node"]
    await_marks(me, "waiting", 3)
    cluster.kill(node)
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "none"]
    assert starts(status) == ["cold", "warm"]
    assert [each["env"]["RANK"] for each in job.marks(2, "started")] == ["0", "1"]
