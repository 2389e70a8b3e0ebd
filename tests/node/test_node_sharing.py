"""prepareNode and cleanUpNode of several jobs on one node, in real processes with no scheduler."""

import json
import subprocess
import sys

import pytest

from dunscaith.node.protocol import ANSWER, CLEAN_UP, PREPARE_NODE
from tests.cluster.handle import wait_for

pytestmark = pytest.mark.timeout(120)
MAIN = "import sys; from dunscaith.node.main import main; sys.exit(main(sys.argv[1]))"
RANKS = ("node_rank", "task", "local_task")


class Job:
    def __init__(self, home, name, started):
        self.home, self.name, self.started, self.stages = home, name, started, {}
        (home / name).mkdir()

    def start(self, stage, *lines):
        config = {"stage": {"name": stage, "lines": lines}, "rescue": ["pack"], "secrets": None}
        config |= {"variables": {"node": "NODE"} | dict.fromkeys(RANKS, "ZERO"), "inherited": {}}
        config |= {"workDir": str(self.home), "logs": str(self.home / self.name), "role": ""}
        config |= {"given": {"ME": self.name, "DISPATCH_JOB_ID": self.name}, "command": ["fit"]}
        config |= {"setup": [], "firstNode": 0, "limits": {}}
        (path := self.home / self.name / f"{stage}-1-0.json").write_text(json.dumps(config))
        self.stages[stage] = subprocess.Popen(
            [sys.executable, "-c", MAIN, path],
            env={"NODE": f"n{hash(self.home)}", "ZERO": "0", "PATH": "/usr/bin:/bin"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.started.append(self.stages[stage])

    def hear(self, stage):
        return json.loads(self.stages[stage].stdout.readline().removeprefix(ANSWER))[1:]

    def arrive(self, prepare, clean_up):
        self.start(CLEAN_UP, *clean_up.split("\n"))
        assert self.hear(CLEAN_UP) == ["waiting", ""]
        self.start(PREPARE_NODE, prepare)
        assert self.hear(PREPARE_NODE) == ["done", ""]

    def leave(self):
        self.stages[CLEAN_UP].stdin.close()
        assert self.hear(CLEAN_UP) == ["done", ""]


@pytest.fixture
def trio(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/part").touch()
    (tmp_path / "local").mkdir()
    started = []
    yield [Job(tmp_path, name, started) for name in "abc"]
    for process in started:
        with process:
            process.kill()


def on_disk(home):
    return sorted(str(path.relative_to(home / "local")) for path in (home / "local").rglob("*"))


def test_the_first_to_come_prepares_and_the_last_to_leave_cleans_up(trio, tmp_path):
    (a, b, c), lines = trio, ("cp -r shared local/data", "rm -r local/data")
    a.arrive(*lines)
    b.arrive(*lines)
    a.leave()
    c.arrive(*lines)
    b.leave()
    assert on_disk(tmp_path) == ["data", "data/part"]
    c.leave()
    assert on_disk(tmp_path) == []


@pytest.mark.parametrize(
    ("clean_up", "between"),
    [
        ("rm -r local/$ME", ["b", "b/part"]),
        ("sh clean.sh", ["b", "b/part"]),
        ("echo $ME; sh hidden.sh", ["a", "a/part", "b", "b/part"]),
        ("rm -rf local/* # $ME", ["a", "a/part", "b", "b/part"]),
    ],
    ids=["its own", "a script", "a script that hides it", "a pattern"],
)
def test_a_clean_up_waits_only_if_it_could_do_harm_and_is_never_lost(
    trio, tmp_path, clean_up, between
):
    (tmp_path / "clean.sh").write_text("rm -r local/$ME")
    (tmp_path / "hidden.sh").write_text("cd local; printenv ME | xargs rm -r")
    for job in trio[:2]:
        job.arrive("cp -r shared local/$ME", clean_up)
    trio[0].leave()
    assert on_disk(tmp_path) == between
    trio[1].leave()
    assert on_disk(tmp_path) == []


def test_other_lines_that_name_the_same_directory_count_too(trio, tmp_path):
    a, b, _ = trio
    a.arrive("mkdir -p local/data", f"rm -rf '{tmp_path}/local/data/'")
    b.arrive("touch local/data/b", "rm local/data/b")
    a.leave()
    assert on_disk(tmp_path) == ["data", "data/b"]
    b.leave()
    assert on_disk(tmp_path) == []


@pytest.mark.parametrize("clean_up", ["", "sh other.sh"], ids=["no clean-up", "its own script"])
def test_so_do_the_scripts_that_the_lines_call(trio, tmp_path, clean_up):
    (tmp_path / "clean.sh").write_text("# not shared/part\nsh inner.sh\n. ./remove.sh")
    (tmp_path / "remove.sh").write_text("data=local/data\nrm -rf $data")
    (tmp_path / "other.sh").write_text("rm -rf local/data")
    (tmp_path / "copy.sh").write_text("cp -rT shared local/data")
    (tmp_path / "inner.sh").touch()
    a, b, c = trio
    a.arrive("sh copy.sh", "sh clean.sh")
    b.arrive("sh copy.sh # b", clean_up)
    c.arrive("ls shared/part", "")
    a.leave()
    assert on_disk(tmp_path) == ["data", "data/part"]
    b.leave()
    assert on_disk(tmp_path) == []


@pytest.mark.parametrize(
    ("clean_up", "left"),
    [
        ("cp local/$ME/part shared/$ME; rm -r local/$ME", ["b", "b/part", "data"]),
        ("sh copy_out.sh", ["b", "b/part", "data"]),
        (
            "mv local/$ME/part shared/$ME\nrmdir local/$ME\nrm -rf local/data",
            ["b", "b/part", "data"],
        ),
    ],
    ids=["one line", "a script", "before a line that has to wait"],
)
def test_results_are_copied_out_at_once(trio, tmp_path, clean_up, left):
    (tmp_path / "copy_out.sh").write_text("cp local/$ME/part shared/$ME\nrm -r local/$ME")
    (tmp_path / "local/data").mkdir()
    for job in trio[:2]:
        job.arrive("mkdir -p local/$ME local/data; cp shared/part local/$ME; ls shared", clean_up)
    trio[0].leave()
    assert (tmp_path / "shared/a").exists()
    assert on_disk(tmp_path) == left


def test_a_newcomer_waits_for_a_clean_up_and_for_a_preparation(trio, tmp_path):
    def gated(word):
        return f"echo {word} >>diary; until [ -e {word} ]; do sleep 0.05; done; echo end >>diary"

    def diary():
        return (tmp_path / "diary").read_text().split()

    def is_waiting(job, stage):
        log = tmp_path / job.name / f"n{hash(tmp_path)}.node-0.log"
        return log.exists() and f"{stage} waits" in log.read_text()

    a, b, c = trio
    a.arrive("touch diary", gated("clean"))
    a.stages[CLEAN_UP].stdin.close()
    wait_for(diary)
    for job in (b, c):
        job.start(CLEAN_UP, gated("clean"))
        wait_for(lambda job=job: is_waiting(job, "the job"))
        job.start(PREPARE_NODE, gated("prepare"))
        wait_for(lambda job=job: is_waiting(job, PREPARE_NODE))
    assert diary() == ["clean"]
    (tmp_path / "clean").touch()
    wait_for(lambda: "prepare" in diary())
    (tmp_path / "prepare").touch()
    assert [job.hear(PREPARE_NODE) for job in (b, c)] == [["done", ""]] * 2
    assert diary() == ["clean", "end", "prepare", "end", "prepare", "end"]
