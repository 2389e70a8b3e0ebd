"""sbatchArgs and srunArgs are checked against the keys that ask for the same things."""

from dataclasses import replace

import pytest

from dunscaith.adapter import Resources, Shape
from dunscaith.errors import BadInputError
from dunscaith_slurm.adapter import SlurmAdapter
from dunscaith_slurm.options import SlurmSettings
from dunscaith_slurm.script import sbatch_options
from tests.adapters.slurm.test_script import REQUEST

TORCHRUN = Shape(
    nodes=2,
    spare_nodes=0,
    gpus_per_node=2,
    tasks_per_node=1,
    workers_per_node=2,
    worker_for_each_gpu=True,
)
UNCOUNTED = replace(TORCHRUN, nodes=1, gpus_per_node=0, workers_per_node=1)
COUNTED = replace(UNCOUNTED, workers_per_node=2, worker_for_each_gpu=False)
TASKS = replace(TORCHRUN, tasks_per_node=2, worker_for_each_gpu=False)
SCRIPT = replace(UNCOUNTED, worker_for_each_gpu=False)


def fit(shape, sbatch="", srun="", role=None, **keys):
    settings = SlurmSettings(sbatch_args=sbatch.split(), srun_args=srun.split(), **keys)
    options, _ = SlurmAdapter().resolve(settings, {}, role or Resources(), None)
    return SlurmAdapter().fit(options, shape)


def asked(shape, start, *arguments, **keys):
    options, gpus = fit(shape, *arguments, **keys)
    request = replace(REQUEST, options=options, gpus_per_node=gpus)
    return [option for option in sbatch_options(request) if option.startswith(start)]


@pytest.mark.parametrize(
    ("shape", "option"),
    [
        *((TORCHRUN, f"--gres={gres}") for gres in ("gpu:1", "gpu", "gpu:h100", "gpu:4", "none")),
        *((TORCHRUN, f"--gres={gres}") for gres in ("tmp:1G,gpu:1", "gres/gpu:1", "gpu:a:2,gpu:b")),
        *((TORCHRUN, each) for each in ("--gpus=2", "--gpus=h100:3", "--gpus-per-task=1")),
        *((TORCHRUN, each) for each in ("--gpus-per-t=1", "--tres-per-task=gres/gpu=1")),
        *(
            (TORCHRUN, each)
            for each in ("--gpus-per-s=1", "--ntasks-per-gpu=1", "--ntasks-per-g=1")
        ),
        *((UNCOUNTED, each) for each in ("--gpus=2", "--gres=gpu:2", "--gpus-per-task=2")),
        (replace(SCRIPT, nodes=2), "--gpus=4"),
    ],
)
@pytest.mark.parametrize("key", ["sbatch", "srun"])
def test_a_wrong_number_of_gpus_is_refused(shape, option, key):
    with pytest.raises(BadInputError, match=f"{key}Args has {option}, .*gpusPerNode"):
        fit(shape, **{key: option})


@pytest.mark.parametrize(
    ("shape", "keys", "named"),
    [
        (replace(TORCHRUN, spare_nodes=1), {"sbatch": "--gpus=4"}, "gpusPerNode"),
        (replace(TORCHRUN, spare_nodes=1), {"sbatch": "--stepmgr"}, "spareNodes"),
        (TORCHRUN, {"srun": "--gpus=4"}, "gpusPerNode"),
        (TORCHRUN, {"srun": "--gpus-per-n=1"}, "gpusPerNode"),
        (TORCHRUN, {"sbatch": "--gpus-per-task=2"}, "gpusPerNode"),
        (TASKS, {"sbatch": "--gpus-per-task=1", "cpus_per_node": 4}, "gpusPerNode"),
        (COUNTED, {"sbatch": "--gres=gpu:2", "srun": "--gres=gpu:1"}, "gpusPerNode"),
        (TORCHRUN, {"sbatch": "--gres=gpu:a100:2", "gpu_type": "h100"}, "gpuType"),
        (SCRIPT, {"sbatch": "--mem-per-cpu=1G", "memory": "4G"}, "memory"),
        (SCRIPT, {"sbatch": "--mem-per-g=1G", "memory": "all"}, "memory"),
        (SCRIPT, {"srun": "--mem-per-cpu=1G"}, "memory"),
        (SCRIPT, {"sbatch": "--cpus-per-gpu=2", "cpus_per_node": 4}, "cpusPerNode"),
        (SCRIPT, {"sbatch": "--tres-per-task=cpu=2", "cpus_per_node": 4}, "cpusPerNode"),
        (SCRIPT, {"sbatch": "--dependency=singleton"}, "--after-any JOB"),
        (SCRIPT, {"sbatch": "--dep=afterok:1,singleton"}, "--after-any JOB"),
        (SCRIPT, {"sbatch": "--depend=afterok:1?Singleton"}, "--after-any JOB"),
    ],
)
def test_an_option_that_contradicts_a_key_is_refused(shape, keys, named):
    with pytest.raises(BadInputError, match=named):
        fit(shape, **keys)


@pytest.mark.parametrize(
    ("shape", "keys", "gpus"),
    [
        (TORCHRUN, {"sbatch": "--gres=gpu:h100:2"}, 2),
        (TORCHRUN, {"sbatch": "--gres=gpu:1 --gres=gpu:2"}, 2),
        (TORCHRUN, {"sbatch": "--gpus=4"}, 2),
        (TORCHRUN, {"sbatch": "--gpus-per-socket=1 --sockets-per-node=2"}, 2),
        (TORCHRUN, {"sbatch": "--gpus-per-task=2", "cpus_per_node": 4}, 2),
        (TORCHRUN, {"sbatch": "--gres=gpu:2", "gpu_request": "none"}, 2),
        (TORCHRUN, {"sbatch": "--cpus-per-gpu=2 --mem-per-gpu=1G --time-min=5"}, 2),
        (TORCHRUN, {"sbatch": "--gres-flags=enforce-binding --dependency=afterok:1"}, 2),
        (TASKS, {"sbatch": "--gpus-per-task=1"}, 2),
        (TASKS, {"srun": "--gpus-per-task=1"}, 2),
        (COUNTED, {"sbatch": "--gpus=2"}, 2),
        (UNCOUNTED, {"sbatch": "--gres=gpu:1"}, 1),
        (SCRIPT, {"sbatch": "--gres=gpu:1g.10gb:2"}, 2),
        (SCRIPT, {"sbatch": "--gres=gpumem:40G"}, 0),
    ],
)
def test_what_agrees_with_the_keys_is_kept(shape, keys, gpus):
    options, fitted = fit(shape, **keys)
    assert (fitted, options.get("sbatchArgs", [])) == (gpus, keys.get("sbatch", "").split())


@pytest.mark.parametrize(
    ("shape", "option", "keys", "last"),
    [
        (TORCHRUN, "--gres=tmp:10G", {}, "--gres=gpu:2,tmp:10G"),
        (TORCHRUN, "--gres=tmp:10G,gpu:2", {"gpu_type": "h100"}, "--gres=gpu:h100:2,tmp:10G"),
        (TORCHRUN, "--gres=tmp:10G", {"gpu_request": "none"}, "--gres=tmp:10G"),
        (SCRIPT, "--gres=tmp:10G", {}, "--gres=tmp:10G"),
    ],
)
def test_another_resource_is_joined_with_the_gpus(shape, option, keys, last):
    assert asked(shape, "--gres", option, **keys)[-1] == last


def test_gpus_that_only_an_option_asks_for_are_not_asked_for_twice():
    assert asked(SCRIPT, "--g", "--gpus=h100:2") == ["--gpus=h100:2"]


def test_all_memory_is_an_option_that_a_role_can_replace():
    assert fit(SCRIPT, memory="all")[0] == {"sbatchArgs": ["--mem=0"]}
    assert fit(SCRIPT, memory="all", role=Resources(memory="1G"))[0] == {"memory": "1G"}
    assert asked(SCRIPT, "--mem", memory="1G", role=Resources(memory="all")) == ["--mem=0"]
    assert "#SCRON --mem=256M" in SlurmAdapter().crontab_directives(SlurmSettings(memory="all"))


def test_min_time_is_kept_as_an_option_and_comes_back_as_a_key():
    stored = fit(SCRIPT, "--comment=x", min_time="90s")[0]
    assert stored == {"sbatchArgs": ["--comment=x", "--time-min=2"]}
    assert SlurmAdapter().as_settings(stored) == {"sbatchArgs": ["--comment=x"], "minTime": "2m"}
    with pytest.raises(BadInputError, match="contradicts minTime"):
        fit(SCRIPT, "--time-min=5", min_time="90s")
