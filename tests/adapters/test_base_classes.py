"""A method with a default is easily overridden under the wrong name, which no call would show."""

import inspect

import pytest

from dunscaith.adapter import Adapter, Scheduler
from dunscaith_local.adapter import LocalAdapter
from dunscaith_local.scheduler import LocalScheduler
from dunscaith_slurm.adapter import SlurmAdapter
from dunscaith_slurm.scheduler import SlurmScheduler


def public(kind):
    names = {*dir(kind), *inspect.get_annotations(kind)}
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        (LocalAdapter, Adapter),
        (SlurmAdapter, Adapter),
        (LocalScheduler, Scheduler),
        (SlurmScheduler, Scheduler),
    ],
)
def test_an_adapter_has_the_names_of_its_base_class_and_no_others(kind, base):
    assert (public(kind), kind.__abstractmethods__) == (public(base), set())


@pytest.mark.parametrize(("kind", "base"), [(SlurmAdapter, Adapter), (SlurmScheduler, Scheduler)])
def test_slurm_relies_on_no_default(kind, base):
    assert [name for name in public(base) if getattr(kind, name) is getattr(base, name, None)] == []
