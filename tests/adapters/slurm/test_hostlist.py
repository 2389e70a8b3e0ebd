"""A list of hosts is counted before it is ever spelt out."""

import json

import pytest

from dunscaith_slurm import hostlist
from tests.spec.reading import extension, read, refusal

pytestmark = pytest.mark.timeout(120)


def excluding(hosts):
    return extension("slurm", f"exclude: {json.dumps(hosts)}")


@pytest.mark.parametrize(
    "hosts",
    [
        "n[1-999999999]",
        "n[1-65537]",
        "n[1-300]x[1-300]",
        "n[1-40000,50000-90000]",
        "a[1-40000],b[1-40000]",
        ["a[1-40000]", "b[1-40000]"],
        "n[9-1]x[1-999999999]",
        "n[1-999999999]x[9-1]",
        "n" + "[1-2]" * 100,
        f"n[1-{'9' * 20}]",
    ],
    ids=lambda hosts: str(hosts)[:30],
)
def test_too_many_nodes_are_refused_without_being_named(hosts, monkeypatch):
    monkeypatch.delattr(hostlist, "_names")
    assert "name at most 65,536 nodes" in refusal(excluding(hosts))


@pytest.mark.parametrize(
    "hosts", [f"n[1-{'9' * 5000}]", "n" * 5000 + "[", "n[[1-2]]", "n[1-]"], ids=len
)
def test_what_is_no_list_is_refused(hosts):
    assert "write a node's name" in refusal(excluding(hosts))


@pytest.mark.parametrize("hosts", ["n[1-65536]", "n[1-256]x[1-256]", "n[00001-65535],login"])
def test_65536_nodes_are_accepted(hosts):
    assert read(excluding(hosts)).options["slurm"].exclude == (hosts,)
    assert hostlist.count(hosts) == len(set(hostlist.expand(hosts))) == 65536
