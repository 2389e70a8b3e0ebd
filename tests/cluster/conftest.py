"""Fixtures that give a test a real cluster and a home on it."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

import pytest

from tests.cluster.handle import DRIVER, KIND, Cluster, Site, why_no_cluster
from tests.cluster.researcher import Researcher

# The files whose tests keep the processor busy, each with the group of one worker's tests.
COSTLY = {
    "test_frameworks.py": "costly-1",
    "test_manual.py": "costly-1",
    "test_hydra.py": "costly-2",
    "test_torchrun.py": "costly-2",
}


class Slot:
    """Holds this worker's one cluster, and replaces it when a test needs other options."""

    def __init__(self) -> None:
        self.cluster: Cluster | None = None

    def fill(self, site: Site) -> Cluster:
        if self.cluster and self.cluster.site != site:
            self.empty()
        self.cluster = self.cluster or Cluster(site)
        return self.cluster

    def empty(self) -> None:
        cluster, self.cluster = self.cluster, None
        if cluster:
            cluster.close()


def site_of(item: pytest.Item) -> Site:
    """Merge the `site` markers, the closest last, and then any indirect parameter."""
    options = {}
    for marker in reversed(list(item.iter_markers("site"))):
        options |= marker.kwargs
    if hasattr(item, "callspec") and item.path.parent == Path(__file__).parent:
        options |= item.callspec.params.get("cluster", {})
    return Site(**options)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Give the tests of each unusual site to one worker, in a row, so that it boots only once.

    The costly tests share two workers, so that they run beside tests that only wait.
    """
    for item in items:
        if item.path.parent == Path(__file__).parent and item.path.name in COSTLY:
            item.add_marker(pytest.mark.xdist_group(COSTLY[item.path.name]))
        if flags := site_of(item).flags():
            item.add_marker(pytest.mark.xdist_group(f"site-{crc32(repr(flags).encode()):08x}"))
        if KIND != "native" and item.get_closest_marker("native"):
            item.add_marker(pytest.mark.skip("it needs the native cluster's cgroups or files"))
    items.sort(key=site_of, reverse=True)


def cannot_test(reason: str) -> None:
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def tools(slot: Slot) -> Path:
    """Has programs/bin and image/, which the native cluster's hosts see too."""
    argv = [DRIVER.with_name("tools"), "/var/cache/dunscaith"]
    answer = subprocess.run(argv, capture_output=True, text=True)
    if answer.returncode:
        cannot_test(answer.stderr.strip())
    return Path(answer.stdout.strip())


@pytest.fixture(scope="session")
def slot() -> Iterator[Slot]:
    if reason := why_no_cluster():
        cannot_test(f"no Slurm cluster can start here: {reason}")
    umask = os.umask(0o022)  # the cluster's users must be able to read what a test writes
    slot = Slot()
    yield slot
    slot.empty()
    os.umask(umask)


@pytest.fixture
def cluster(request: pytest.FixtureRequest, slot: Slot) -> Iterator[Cluster]:
    """An idle cluster with an empty queue."""
    cluster = slot.fill(site_of(request.node))
    log = cluster.logs / "slurmctld.log"
    start = log.stat().st_size
    yield cluster
    print("slurmctld.log:", log.read_bytes()[start:].decode(errors="replace"), sep="\n")
    try:
        cluster.reset()
    except BaseException:
        slot.empty()
        raise


@pytest.fixture
def home(cluster: Cluster) -> Path:
    """An empty directory that is hpc's home, and where hpc's commands start."""
    return cluster.new_home()


@pytest.fixture
def me(cluster: Cluster, home: Path) -> Iterator[Researcher]:
    """hpc, with dunscaith. Fails the test if two attempts overlapped or one ran twice."""
    me = Researcher(cluster, home, forks=True)
    yield me
    print(me.records())
    assert me.violations() == []


@pytest.fixture
def images(me: Researcher, tools: Path) -> dict[str, object]:
    """Gives hpc Apptainer and the preset `small`, which has no Python. Returns those settings."""
    program, presets = str(tools / "programs/bin/apptainer"), {"small": str(tools / "image")}
    me.configure(images={"program": program, "presets": presets})
    return {"program": program, "presets": presets}
