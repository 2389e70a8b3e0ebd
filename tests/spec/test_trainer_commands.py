"""`trl sft` and `llamafactory-cli train`, which start their own workers."""

import pytest

from dunscaith.node.launchers import torchrun_variables
from dunscaith.node.protocol import Place
from tests.spec.reading import refusal
from tests.spec.test_launch_plan import job, plan

STANDARD = "--deepspeed_multinode_launcher=standard"


@pytest.mark.parametrize(
    ("given", "nodes", "added", "supplies_mode"),
    [
        ("--config a.yaml", 2, f"--num_machines=2 --num_processes=8 {STANDARD}", True),
        ("--accelerate_config zero3", 2, f"--num_machines=2 --num_processes=8 {STANDARD}", False),
        ("--accelerate_config zero3", 1, "--num_processes=4 --num_machines=1", False),
        ("--use_peft --nproc_per_node 4", 2, "", None),
    ],
)
def test_trl_is_started_once_on_each_node_with_no_rank(given, nodes, added, supplies_mode):
    found = plan(f"trl sft {given}", "gpusPerNode: 4", nodes)
    assert found.command == ("trl", "sft", *added.split(), *given.split())
    assert (found.tasks_per_node, found.workers_per_node, bool(found.torchrun)) == (1, 4, True)
    assert (found.launcher and found.launcher.supplies_mode) == supplies_mode


@pytest.mark.parametrize("flag", ["--machine_rank 0", "--node_rank 0"])
def test_trl_may_not_connect_the_nodes_by_hand(flag):
    assert "dunscaith connects the 2 nodes itself" in refusal(job(f"trl sft {flag}"))


@pytest.mark.parametrize("command", ["trl vllm-serve", "llamafactory-cli chat a.yaml"])
def test_their_other_commands_are_like_any_other(command):
    assert plan(command).torchrun is None


def test_llama_factory_is_told_by_variables():
    found = plan("llamafactory-cli train a.yaml", "gpusPerNode: 4")
    config = {"nodes": 2, "workersPerNode": found.workers_per_node, "firstNode": 0, "role": ""}
    config |= {"torchrun": {}, "launcher": {"name": found.launcher.name}}
    variables = torchrun_variables(config, Place(config, "n2", 1, 1, 0), "n1", 5000)
    expected = {"FORCE_TORCHRUN": 1, "NNODES": 2, "NPROC_PER_NODE": 4, "NODE_RANK": 1}
    assert variables.items() >= expected.items()
