"""The launch table, and the reading of torchrun's flags."""

import json
import shlex

import pytest

from dunscaith.spec.launchers import torchrun
from dunscaith.spec.launchers.parser import CommandError
from dunscaith.spec.launchers.plan import LaunchPlan
from tests.spec.reading import read, refusal

WRAPPED = "extensions: [{namespace: launch, launcher: torchrun}]"


def job(command: str, keys: str = "", nodes: int = 2) -> str:
    return f"command: {json.dumps(shlex.split(command))}\nnodes: {nodes}\n{keys}"


def plan(command: str, keys: str = "", nodes: int = 2) -> LaunchPlan:
    return read(job(command, keys, nodes)).plan


COUNTS = "--nnodes=2 --nproc-per-node"
PLANS = [
    ("torchrun a.py", "", f"torchrun {COUNTS}=1 a.py", 1, 1),
    ("torchrun a.py", "gpusPerNode: 8", f"torchrun {COUNTS}=8 a.py", 1, 8),
    ("torchrun a.py", "gpusPerNode: 8\nprocsPerNode: 4", f"torchrun {COUNTS}=4 a.py", 1, 4),
    ("torchrun --nproc-per-node=8 a.py", "procsPerNode: 8", f"torchrun {COUNTS}=8 a.py", 1, 8),
    ("torchrun --nproc-per-node 2 a.py", "gpusPerNode: 8", f"torchrun {COUNTS} 2 a.py", 1, 2),
    ("torchrun --nproc-per-node=gpu a.py", "gpusPerNode: 4", f"torchrun {COUNTS}=gpu a.py", 1, 4),
    ("/v/torchrun a.py --nnodes=9", "", f"/v/torchrun {COUNTS}=1 a.py --nnodes=9", 1, 1),
    ("torchrun --nnodes=2:2 a.py", "", "torchrun --nproc-per-node=1 --nnodes=2:2 a.py", 1, 1),
    (
        "python3 -u -m torch.distributed.run a.py",
        "",
        f"python3 -u -m torch.distributed.run {COUNTS}=1 a.py",
        1,
        1,
    ),
    ("torchrun a.py", WRAPPED, f"torchrun {COUNTS}=1 a.py", 1, 1),
    ("a.py", f"gpusPerNode: 4\n{WRAPPED}", f"torchrun {COUNTS}=4 a.py", 1, 4),
    ("./fit x", WRAPPED, f"torchrun {COUNTS}=1 --no-python ./fit x", 1, 1),
    (
        "/v/python a.py",
        WRAPPED,
        f"/v/python -m torch.distributed.run {COUNTS}=1 --no-python /v/python a.py",
        1,
        1,
    ),
    ("python a.py", "gpusPerNode: 8", "python a.py", 1, 1),
    ("python a.py", "procsPerNode: 4", "python a.py", 4, 4),
    ("python a.py -m torch.distributed.run", "", "python a.py -m torch.distributed.run", 1, 1),
    ("sh -c 'torchrun a.py'", "", "sh -c 'torchrun a.py'", 1, 1),
]


@pytest.mark.parametrize(("command", "keys", "planned", "tasks", "workers"), PLANS)
def test_the_launch_table(command, keys, planned, tasks, workers):
    result = plan(command, keys)
    assert shlex.join(result.command) == planned
    assert (result.tasks_per_node, result.workers_per_node) == (tasks, workers)
    assert bool(result.torchrun) == ("--nnodes=2" in planned)


@pytest.mark.parametrize(
    ("command", "keys"), [("torchrun --no-python --role r ./fit x", ""), ("./fit x", WRAPPED)]
)
def test_the_workers_program_is_found(command, keys):
    result = plan(command, keys)
    assert result.command[result.torchrun.program_at] == "./fit"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (True, False, False)),
        ("--tee 3", (False, False, False)),
        ("--max-restarts=0", (True, False, False)),
        ("--max_restarts 3 --rdzv-backend=c10d", (True, True, True)),
    ],
)
def test_what_the_runtime_must_know_of_torchrun(flags, expected):
    agent = plan(f"torchrun {flags} a.py").torchrun
    assert (agent.wraps_workers, agent.restarts, agent.c10d) == expected


CONFLICTS = {
    "--nnodes=3 a.py": "contradicts nodes, which is 2",
    "--nnodes 1:2 a.py": "contradicts nodes",
    "--nproc_per_node=8 a.py": "contradicts procsPerNode, which is 4",
    "--nproc=8 a.py": "contradicts procsPerNode",
    "--nproc-per-node=0 a.py": "at least 1",
    "--nproc-per-node=$GPUS a.py": "give it a number",
    "--standalone a.py": "remove --standalone",
    "--node-rank=0 a.py": "remove --node-rank",
    "--master-addr=head a.py": "remove --master-addr",
    "--rdzv-endpoint=head:1 a.py": "remove --rdzv-endpoint",
    "--rdzv-backend=etcd a.py": "use the static or the c10d backend",
    "--no-python -m a": "either --no-python or --module",
    "--nodes 2 a.py": "did you mean --nnodes?",
    "--lr 1 a.py": "put the script's own flags after the script",
    "--rdzv=a a.py": "write it in full",
    "--nnodes": "give this flag of torchrun a value",
    "--nnodes=2": "add the script",
}


@pytest.mark.parametrize(("arguments", "message"), CONFLICTS.items(), ids=CONFLICTS)
def test_a_flag_that_contradicts_the_file(arguments, message):
    (said,) = refusal(job(f"torchrun {arguments}", "procsPerNode: 4")).splitlines()
    assert "line 1: /command/1 is" in said
    assert message in said


def test_one_node_may_stand_alone():
    assert "--standalone" in plan("torchrun --standalone a.py", nodes=1).command


@pytest.fixture(scope="module")
def parser():
    return pytest.importorskip("torch.distributed.run", reason="torch is absent").get_args_parser()


def test_the_flags_that_take_a_value_are_those_of_torchrun(parser):
    theirs = {
        flag: action.nargs != 0 for action in parser._actions for flag in action.option_strings
    }
    grammar = torchrun.GRAMMAR
    names = {grammar.spell(name): name for name in grammar.switches | grammar.valued}
    ours = {flag: name in grammar.valued for flag, name in names.items() if flag in theirs}
    assert "--nnodes" in ours
    assert ours.items() <= theirs.items()


def test_a_flag_of_a_newer_torchrun_is_passed_when_its_value_is_joined():
    assert plan("torchrun --novel=1 a.py").command[-2:] == ("--novel=1", "a.py")


@pytest.mark.parametrize(
    "arguments",
    [
        "a.py --nnodes 4",
        "--nnodes 2 --nnodes=3 a.py",
        "--nproc_per_node 2 --master_port=1 a.py b",
        "--nproc-per 2 --standal a.py",
        "-m pkg.fit -m",
        "-r 3 -t3 a.py",
        "-r=3 a.py",
        "-mt 3 pkg",
        "--role a.py b.py",
        "--role= a.py",
        "--role '--a b' a.py",
        "--max-restarts -1 a.py",
        "--no-python -- fit --role x",
    ],
)
def test_flags_are_read_as_torchrun_reads_them(parser, arguments):
    words = shlex.split(arguments)
    theirs, ours = parser.parse_args(words), torchrun.read(["torchrun", *words])
    assert list(ours.argv[ours.end :]) == [theirs.training_script, *theirs.training_script_args]
    defaults = vars(parser.parse_args([theirs.training_script, *theirs.training_script_args]))
    assert {flag.name: ours.value(flag.name) for flag in ours.flags} == {
        name: "" if value is True else str(value)
        for name, value in vars(theirs).items()
        if value != defaults[name]
    }


@pytest.mark.parametrize(
    "arguments", ["", "--role", "--role --nnodes=1 a.py", "--standalone=1 a.py", "--n 1 a.py"]
)
def test_what_torchrun_refuses_is_refused(parser, arguments):
    with pytest.raises(SystemExit):
        parser.parse_args(arguments.split())
    with pytest.raises(CommandError):
        torchrun.read(["torchrun", *arguments.split()])
