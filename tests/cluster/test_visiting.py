"""A box, and shell, exec and cp."""

import json
import os

from tests.cluster.handle import PYTHON
from tests.cluster.researcher import story, trainer

# Types each line at a prompt of a real terminal, and prints all that the terminal showed.
TYPIST = r"""
import fcntl, os, pty, struct, sys, termios
pid, terminal = pty.fork()
if not pid:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
    os.execvp("dunscaith", ["dunscaith", "shell", sys.argv[1]])
for cue, line in zip(sys.argv[2::2], sys.argv[3::2]):
    shown = b""
    while cue.encode() not in shown:
        shown += os.read(terminal, 4096)
    sys.stdout.buffer.write(shown)
    os.write(terminal, line.encode())
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
AWKWARD = "-a b'$(x)\"é"


def test_a_box_stays_up_for_visits_until_it_is_taken_down(me):
    box = me.launch("--wait", kind="box", resources={"gpu": "h100:1"}, env={"WORD": AWKWARD})
    assert box.run("exec", "--", "printenv", "WORD", "CUDA_VISIBLE_DEVICES").stdout.split("\n") == [
        *(AWKWARD, "0", "")
    ]
    script = 'cat; echo "$0" >&2; exit 42'
    answer = box.run("exec", "--", "sh", "-c", script, AWKWARD, input="in\n", check=False)
    assert (answer.returncode, answer.stdout) == (42, "in\n")
    assert [line for line in answer.stderr.splitlines() if "srun: " not in line] == [AWKWARD]
    missing = box.run("exec", "--", "no-such-program", check=False)
    assert missing.returncode == 127
    assert "no-such-program cannot be run" in missing.stderr
    assert box.status()["state"] == "running"

    box.run("down")
    me.await_empty_queue()
    assert "is cancelled, not running" in box.run("exec", "--", "true", check=False).stderr


def test_a_shell_has_the_terminal_with_its_size_and_its_interrupt(me, cluster):
    box = me.launch(kind="box")
    keys = ["$ ", "stty size; sh -c 'echo $TERM-$((1 + 1)); exec sleep 600'\n", "vt100-2", "\x03"]
    keys += ["$ ", "exit 9\n"]
    answer = cluster.run(PYTHON, "-c", TYPIST, box.id, *keys, env={"TERM": "vt100"}, check=False)
    assert answer.returncode == 9
    assert "31 97" in answer.stdout
    assert box.status()["state"] == "running"


def test_cp_carries_files_and_directories_both_ways(me, home):
    box, data = me.launch(kind="box"), os.urandom(3 << 20)
    (me.directory("tree/inner") / AWKWARD).write_bytes(data)
    me.run("cp", "tree", f"{box.id}:/dev/shm/there")
    assert box.run("exec", "--", "ls", "/dev/shm/there/inner").stdout == f"{AWKWARD}\n"
    me.run("cp", f"{box.id}:/dev/shm/there/inner/{AWKWARD}", ".")
    me.run("cp", f"{box.id}:/dev/shm/there", "back")
    assert (home / AWKWARD).read_bytes() == (home / "back/inner" / AWKWARD).read_bytes() == data
    answer = me.run("cp", f"{box.id}:/dev/shm/absent", f"./{AWKWARD}", check=False)
    assert answer.returncode == 1
    assert (home / AWKWARD).read_bytes() == data


def test_cp_reads_paths_as_cp_does_and_never_replaces_a_file_by_itself(me, home):
    box = me.launch(kind="box")
    (me.directory("tree") / "log").write_text("one")
    (home / "link").symlink_to("tree")
    inode = (home / "tree/log").stat().st_ino
    for source, target in (("tree/log", "tree"), ("tree", ".")):
        answer = me.run("cp", f"{box.id}:{source}", target, check=False)
        assert (answer.returncode, "the same file" in answer.stderr) == (1, True)
    assert (home / "tree/log").stat().st_ino == inode
    me.run("cp", "tree/log", f"{box.id}:~")
    me.run("cp", "tree/.", f"{box.id}:~/contents")
    me.run("cp", "link/", f"{box.id}:followed")
    assert not (home / "followed").is_symlink()
    assert [(home / each / "log").read_text() for each in (".", "contents", "followed")] == [
        "one"
    ] * 3


def test_down_tells_of_an_older_job_that_has_the_name(me):
    older = me.launch(kind="box", name="twin")
    me.launch(kind="box", name="twin")
    assert f"job {older.id} has this name too" in me.run("down", "twin").stderr


def test_a_box_ends_at_its_ttl(me):
    status = me.launch(kind="box", ttl="5s").await_end()
    assert (status["state"], status["reason"]) == ("cancelled", "its ttl of 5s has passed")
    me.await_empty_queue()


def test_a_box_that_reaches_its_time_limit_has_not_failed(me, cluster):
    box = me.launch("--wait", kind="box")
    cluster.admin("scontrol", "update", f"JobId={box.slurm_id}", "EndTime=now+2")
    status = box.await_end()
    assert story(status) == ["cancelled", "time-limit"]
    assert status["reason"] == "it has reached its time limit"


def test_a_visit_that_fails_is_no_failure_of_the_job(me):
    job = me.submit(trainer("train"), nodes=2, procsPerNode=2, launch={"setup": "echo loaded"})
    nodes = [mark["node"] for mark in job.await_training()]
    assert [pod["name"] for pod in json.loads(job.run("pods", "--json").stdout)] == [
        *("main-0", "main-1")
    ]
    assert job.run("exec", "--replica", 1, "--", "hostname").stdout == f"{nodes[2]}\n"
    assert job.run("exec", "--", "sh", "-c", "kill -9 $$", check=False).returncode == 137
    me.tell("finish")
    assert story(job.await_end()) == ["succeeded", "none"]
