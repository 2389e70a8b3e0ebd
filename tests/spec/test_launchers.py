"""`accelerate launch` and `deepspeed` in the launch table, and the reading of their flags."""

import argparse
import shlex

import pytest

from dunscaith.spec.launchers import accelerate, deepspeed
from tests.spec.reading import refusal
from tests.spec.test_launch_plan import WRAPPED, job, plan

GPUS, PROCS = "gpusPerNode: 8", "procsPerNode: 4"
SPELLINGS = {
    "accelerate": [
        *("accelerate launch", "/v/bin/accelerate launch", "accelerate-launch"),
        *("python -m accelerate.commands.launch", "python3 -um accelerate.commands.launch"),
        "python -m accelerate.commands.accelerate_cli launch",
    ],
    "deepspeed": ["deepspeed", "/v/bin/ds", "python -m deepspeed.launcher.runner"],
}


@pytest.mark.parametrize(("name", "head"), [(k, v) for k in SPELLINGS for v in SPELLINGS[k]])
@pytest.mark.parametrize("keys", ["", WRAPPED], ids=["alone", "launcher"])
def test_each_spelling_is_one_task_and_is_never_nested(name, head, keys):
    result, words = plan(f"{head} a.py --num_nodes 9 --cpu", f"{GPUS}\n{keys}"), head.split()
    assert (result.launcher.name, result.launcher.flags_at) == (name, len(words))
    assert (result.tasks_per_node, result.workers_per_node) == (1, 8)
    assert list(result.command[: len(words)]) == words
    assert result.command[-4:] == ("a.py", "--num_nodes", "9", "--cpu")


@pytest.mark.parametrize(
    ("command", "keys", "workers"),
    [
        ("accelerate launch a.py", "", 1),
        ("accelerate launch a.py", f"{GPUS}\n{PROCS}", 4),
        ("accelerate launch --num-processes 4 --num_machines=2 a.py", GPUS, 2),
        ("accelerate launch --mixed_precision bf16 -m --num_processes=8 pkg", PROCS, 4),
        ("deepspeed a.py", "", 1),
        ("deepspeed a.py", f"{GPUS}\n{PROCS}", 4),
        ("deepspeed --num_gpus 2 --num_nodes=2 a.py", GPUS, 2),
        ("deepspeed -q --num_acc=3 a.py", GPUS, 3),
    ],
)
def test_the_workers_on_a_node(command, keys, workers):
    assert plan(command, keys).workers_per_node == workers


@pytest.mark.parametrize(
    ("command", "keys", "nodes", "tasks"),
    [
        ("accelerate launch --cpu a.py", PROCS, 2, 4),
        ("accelerate launch --cpu a.py", f"{GPUS}\n{WRAPPED}", 2, 8),
        ("accelerate launch --num_processes=1 a.py", PROCS, 2, 4),
        ("accelerate launch --config_file=own.yaml a.py", "", 1, 1),
        ("accelerate test", GPUS, 2, 1),
        ("deepspeed --help", GPUS, 2, 1),
    ],
)
def test_a_command_that_needs_no_wiring_is_left_as_it_is(command, keys, nodes, tasks):
    result = plan(command, keys, nodes)
    assert (shlex.join(result.command), result.tasks_per_node) == (command, tasks)
    assert (result.launcher, result.torchrun) == (None, None)


def test_on_one_node_deepspeed_may_choose_its_own_devices():
    result = plan(command := "deepspeed --include localhost:1,3 a.py", GPUS, nodes=1)
    assert (shlex.join(result.command), result.workers_per_node) == (command, 2)
    assert not result.launcher.supplies_count


CONFLICTS = {
    "accelerate-launch --num_machines 3": "contradicts nodes, which is 2",
    "accelerate-launch --num-processes=4": "contradicts procsPerNode, which makes 8",
    "accelerate-launch --num_processes=7": "a multiple of 2",
    "accelerate-launch --num_processes=$N": "a multiple of 2",
    "accelerate-launch --machine-rank 0": "remove --machine_rank",
    "accelerate-launch --main_process_ip=head": "remove --main_process_ip",
    "accelerate-launch --main_process_port=0": "must agree on the port",
    "accelerate-launch --rdzv_backend=etcd": "use the static or the c10d backend",
    "accelerate-launch --deepspeed_multinode_launcher pdsh": "remove it",
    "deepspeed --num_nodes=1": "contradicts nodes, which is 2",
    "deepspeed --num_gpus=8": "contradicts procsPerNode, which is 4",
    "deepspeed --num_gpus=0": "at least 1",
    "deepspeed -H hosts": "remove --hostfile",
    "deepspeed --hostf=hosts": "remove --hostfile",
    "deepspeed -ia@b": "remove --include",
    "deepspeed --launcher slurm": "remove --launcher",
    "deepspeed --master_addr=head": "remove --master_addr",
    "deepspeed --node_rank=0": "remove --node_rank",
}


@pytest.mark.parametrize(("command", "message"), CONFLICTS.items(), ids=CONFLICTS)
def test_a_flag_that_contradicts_the_file(command, message):
    (said,) = refusal(job(f"{command} a.py", PROCS)).splitlines()
    assert "line 1: /command/1 is" in said
    assert message in said


def assert_agree(grammar, parser):
    flags = [(flag, action) for action in parser._actions for flag in action.option_strings]
    assert len(flags) > 20
    for flag, action in flags:
        is_long = flag.startswith("--")
        [name] = (
            grammar.expansions(flag[2:].replace("-", "_"))
            if is_long
            else [grammar.aliases[flag[1]]]
        )
        assert (name in grammar.switches) == (action.nargs == 0), flag


def test_the_switches_are_those_of_accelerate():
    launch = pytest.importorskip("accelerate.commands.launch", reason="accelerate is absent")
    assert_agree(accelerate.GRAMMAR, launch.launch_command_parser())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.extras
def test_the_switches_are_those_of_deepspeed(monkeypatch):
    from deepspeed.launcher import runner

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda parser, args: parser)
    assert_agree(deepspeed.GRAMMAR, runner.parse_args())
