"""What the command is given: its words, its environment, its place and its resources."""

import json
import os

import pytest

from tests.cluster.handle import PYTHON
from tests.cluster.researcher import rule, story, trainer

AWKWARD = [
    "a b",
    "",
    "$(touch x) `touch x` $HOME",
    "'\"\\",
    "l1\nl2\r\n",
    "--",
    "%j #é🚀",
    "*",
    ":",
]
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['V'], os.getcwd()]))"


@pytest.mark.parametrize("launch", [None, {"setup": ["true"]}], ids=["plain", "setup"])
def test_users_text_stays_text(me, cluster, home, launch):
    root = "r %j 'é\" #$x"
    place, name = home / "w $(touch x); 'é' %j", "a|b,c\n#SBATCH --hold $(touch x)\x1b[2J"
    place.mkdir()
    shell = {"DUNSCAITH_ROOT": home / root}
    command = [PYTHON, "-c", SHOW, *AWKWARD]
    me.write(command, launch=launch, name=name, workDir=place.name, env={"V": "".join(AWKWARD)})
    job = me.run("submit", "job.json", "--wait", env=shell).stdout.strip()
    printed = me.run("logs", job, env=shell).stdout
    assert json.loads(printed) == [AWKWARD, "".join(AWKWARD), str(place)]
    assert json.loads(me.run("status", job, "--json", env=shell).stdout)["name"] == name
    assert "\x1b" not in me.run("list", env=shell).stdout + me.run("status", job, env=shell).stdout
    assert "attempt 1 starts" in next((home / root).glob("jobs/*/attempts/1/batch.log")).read_text()
    assert list(home.glob("**/x")) == []


def test_a_root_that_slurm_cannot_spell_is_refused(me):
    me.write(trainer("done"))
    answer = me.run("submit", "job.json", "--root", "back\\slash", check=False)
    assert (answer.returncode, "backslash" in answer.stderr) == (2, True)


def test_plain_tasks_get_their_ranks_and_one_routable_address(me):
    job = me.submit(trainer("train"), nodes=2, procsPerNode=2, gpusPerNode=2, timeLimit="1h")
    environments = [place["env"] for place in job.await_training()]
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    ranks = ["".join(env[name] for name in names) for env in environments]
    assert ranks == ["00042", "11042", "20142", "31142"]
    [(address, _)] = {(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in environments}
    first = job.state.attempt.claim.nodes[0]
    assert me.cluster.run("getent", "hosts", first).stdout.split()[0] == address
    assert {env["CUDA_VISIBLE_DEVICES"] for env in environments} == {"0,1"}
    deadline = me.cluster.run("squeue", "-ho", "%e", env={"SLURM_TIME_FORMAT": "%s"}).stdout
    assert environments[0]["DISPATCH_DEADLINE"] == deadline.strip()


def test_the_step_has_all_of_the_nodes_cpus(me, cluster):
    job = me.submit(trainer("train"), slurm={"cpusPerNode": 3, "memory": "1G"})
    job.await_training()
    assert " CPUs=3 " in cluster.run("scontrol", "show", "step", job.slurm_id + ".0").stdout


def test_setup_runs_before_the_command_and_changes_its_environment(me):
    job = me.submit(trainer("done"), launch={"setup": "export LOADED=cuda\ncd ."})
    assert job.await_training()[0]["env"]["LOADED"] == "cuda"


def test_no_process_of_an_attempt_outlives_it(me):
    daemon = f"setsid {PYTHON} trainer.py deaf done & until [ -e journal/*.started ]; do :; done"
    script = f"if [ $DISPATCH_ATTEMPT = 1 ]; then {daemon}; exit 1; fi; {' '.join(trainer('done'))}"
    job = me.submit(["sh", "-c", script], rule("non-zero-exit", "restart"))
    assert story(job.await_end()) == ["succeeded", "non-zero-exit restart", "none"]


def test_values_of_variables_stay_private(me, cluster):
    secrets = [os.urandom(8).hex() for _ in range(2)]
    job = me.submit(["sleep", "600"], env={"TOKEN": secrets[0]}, shell={"KEY": secrets[1]})
    job.await_state("running")
    patterns = [f"--regexp={secret}" for secret in secrets]
    places = ("/var/spool/slurmctld", me.root)
    found = cluster.admin("grep", "-rl", *patterns, *places, host="slurmctld").stdout.split()
    assert {os.path.dirname(path) for path in found} == {str(job.record.paths.private)}
    assert cluster.run("ls", job.record.paths.private, user="ops", check=False).returncode


@pytest.mark.site(
    accounting=False,
    gpus=False,
    memory_limits=False,
    conf=[
        "SelectType=select/linear",
        "SelectTypeParameters=",
        "DefMemPerCPU=",
        "NodeName=n[1-3] CPUs=4",
    ],
)
def test_a_site_with_whole_nodes_that_schedules_neither_memory_nor_gpus(me):
    me.configure("slurm: {gpuRequest: none}")
    rules = rule("non-zero-exit", "restart"), rule("node-lost", "resubmit")
    job = me.submit(trainer("crash:1", "done"), *rules, nodes=2, gpusPerNode=4)
    assert story(job.await_end()) == ["succeeded", "non-zero-exit restart", "none"]
    me.await_empty_queue()
