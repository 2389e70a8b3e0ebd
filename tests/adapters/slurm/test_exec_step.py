"""Pyxis's flags, as its documentation spells them."""

import pytest

from dunscaith.adapter import ExecStep, Handle
from dunscaith.errors import BadInputError
from dunscaith.records.job import Mount
from dunscaith_slurm.exec_step import options


def flags(image, *mounts):
    step = ExecStep(Handle(id="7", cluster=None), "n1", image=image, mounts=mounts, work_dir="/w")
    return [each for each in options(step) if "container" in each]


@pytest.mark.parametrize(
    ("image", "spelt"),
    [
        ("docker://nvcr.io/nvidia/pytorch:24.01", "nvcr.io#nvidia/pytorch:24.01"),
        ("docker://host.example#team/image", "host.example#team/image"),
        ("docker://me@host.example:5000#team/image:1", "me@host.example:5000#team/image:1"),
        ("/images/a#b.sqsh", "/images/a#b.sqsh"),
        ("docker://pytorch/pytorch:2.1", "pytorch/pytorch:2.1"),
        ("docker://ubuntu:22.04", "ubuntu:22.04"),
        ("/images/torch.sqsh", "/images/torch.sqsh"),
    ],
)
def test_an_image_and_its_mounts(image, spelt):
    mounts = Mount(source="/a", target="/b"), Mount(source="/c", target="/d", read_only=True)
    assert flags(image, *mounts) == [
        f"--container-image={spelt}",
        "--container-mounts=/a:/b,/c:/d:ro",
        "--container-workdir=/w",
        "--no-container-entrypoint",
    ]


def test_a_named_container_is_started_anew_with_each_steps_own_mounts():
    step = ExecStep(Handle(id="7", cluster=None), "n1", image="/torch.sqsh", container="ours")
    assert "--container-name=ours:no_exec" in options(step)
    assert not any("mounts" in each for each in options(step))


def test_a_path_that_its_list_cannot_hold_is_refused():
    with pytest.raises(BadInputError, match="a comma or a colon"):
        flags("/torch.sqsh", Mount(source="/a,b", target="/b"))
