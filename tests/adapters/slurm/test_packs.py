"""What a member's step is given, and how a site's nodes and limits size a pack."""

import re
from datetime import timedelta
from pathlib import Path

import pytest

from dunscaith.adapter import Pack, Request, Room
from dunscaith_slurm import limits, packs
from dunscaith_slurm.batch.start import IN_PLACE
from dunscaith_slurm.step_shape import as_step

PARTITIONS = [{"PartitionName": "gpu", "QoS": "small", "MaxTime": "2-00:00:00"}]
NODES = "\n".join(
    [
        *(f"a{n}|gpu|idle|64|500000|gpu:a100:4(S:0-1)|x|2" for n in range(3)),
        "big|gpu|idle|128|2000000|gpu:h100:8|x|2",
    ]
)


def member(gpus=1, memory=None, is_batch=False, **options):
    shape = {"gpus_per_node": gpus, "memory": memory, "is_batch": is_batch}
    return Request("x", "t", options, (), Path(), Path(), "/", **shape)


@pytest.mark.parametrize(
    ("request_", "config", "expected"),
    [
        (member(), {}, (4, 2, None)),
        (member(cpusPerNode=31), {}, (2, 32, None)),
        (member(memory=200_000), {}, (2, 2, 200_000)),
        (member(), {"DefMemPerNode": "150000"}, (3, 2, 150_000)),
        (member(0), {"DefMemPerCPU": "25000"}, (10, 2, None)),
        (member(gpuType="h100"), {}, (8, 2, None)),
    ],
)
def test_the_commonest_suitable_node_sets_the_room(request_, config, expected):
    room = packs.room(request_, config, PARTITIONS, NODES)
    assert (room.per_node, room.cpus, room.memory) == expected


def test_the_strictest_limits_of_the_association_and_its_qos_hold():
    associations = "\n".join(
        [
            "c|lab|lab|||normal|9|||12:00:00|cpu=64|",
            "c|lab|other|||normal|1||||cpu=1|",
            "d|lab|lab|||normal|1||||cpu=1|",
        ]
    )
    qos = "normal||5||1-00:00:00|||\nsmall||||||gres/gpu=6|\nother|1|1|1|00:01:00|||"
    room = Room(per_node=4, nodes=9, cpus=8, longest=timedelta(days=2))
    found = limits.within_limits(room, member(), "c", PARTITIONS, associations, qos)
    assert (found.jobs, found.per_job, found.longest) == (5, 6, timedelta(hours=12))
    assert limits.within_limits(room, member(), "c", PARTITIONS, "", "") == room


def test_a_member_has_an_equal_share_of_what_it_leaves_to_the_site():
    job = "JobId=1\n   Nodes=a[0-1] CPU_IDs=0-15,32-47 Mem=8000\n   Nodes=b CPU_IDs=0 Mem=1"
    pack = Pack(kind="k", nodes=3, per_node=4, cpus=2, memory=None, time_limit=timedelta())
    asked = member(memory=100, cpusPerNode=2)
    assert {"--cpus-per-task=8", "--mem=2000M", "--gres=gpu:1"} < {
        *packs.member_srun(member(), pack, "a1", job)
    }
    assert {"--cpus-per-task=2", "--mem=100M"} < {*packs.member_srun(asked, pack, "a1", job)}
    assert "--overlap" not in packs.member_srun(asked, pack, "a1", job)


def test_a_scripts_directives_become_plain_keys():
    directives = ["--gpus-per-task=a100:2", "--cpus-per-gpu=3", "--ntasks=1", "--output=o"]
    step = as_step(member(2, is_batch=True, directives=directives, sbatchArgs=["--mem-per-cpu=1G"]))
    found = [step.options[key] for key in ("gpuType", "cpusPerNode", "directives", "sbatchArgs")]
    assert (step.memory, found) == (6144, ["a100", 6, ["--output=o"], []])


@pytest.mark.parametrize(
    "options",
    [
        {"directives": ["--ntasks=2"]},
        {"directives": ["--gres=gpu:1,nvme:100"]},
        {"sbatchArgs": ["--mem=0"]},
        {"sbatchArgs": ["--nodelist=a1"]},
        {"sbatchArgs": ["--licenses=x:1"]},
        {"srunArgs": ["--overlap"]},
        {"gpuRequest": "none"},
    ],
)
def test_what_a_step_cannot_have_to_itself_is_an_obstacle(options):
    assert packs.obstacle(member(**options))
    assert not packs.obstacle(member(sbatchArgs=["--comment=x", "--mail-type=END"]))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("srun python train.py -n 2", False),
        ("# run it with sbatch", False),
        ("srun --container-image=x python train.py", True),
        ("/usr/bin/srun hostname", True),
        ("srun $FLAGS python train.py", True),
        ("trap 'scontrol requeue $SLURM_JOB_ID' USR1", True),
    ],
)
def test_a_script_that_counts_on_its_job_is_not_packed_by_default(line, expected):
    assert packs.wants_own_job({}, f"#!/bin/bash\n#SBATCH -c 2\n{line}\n") is expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", True),
        ("-n1 -N 1 -u --cpu-bind=none --gres=gpu:1 -c 4", True),
        ("-n2", False),
        ("-n 10", False),
        ("--output=x", False),
        ("--export=NONE", False),
        ("--container-image=x", False),
    ],
)
def test_only_an_srun_that_adds_nothing_runs_in_place(options, expected):
    assert bool(re.fullmatch(IN_PLACE, options)) is expected
