"""The options and the fixtures that several folders share, and a last word on what was skipped."""

import json
import os
from collections import Counter, defaultdict

import pytest

from tests.commands import run_command
from tests.groups.bench import Bench
from tests.records.making import HOSTILE, RUNNING, SUCCESS, ago, lived
from tests.scheduling import MemoryScheduler


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--histories", type=int, default=1000, help="how many histories the simulation lives"
    )


def pytest_configure(config: pytest.Config) -> None:
    """Give each worker a session, because Linux shares the processor out by session.

    Each Slurm step has one too, so workers that shared one would starve beside a few busy jobs.
    """
    if hasattr(config, "workerinput"):
        os.setsid()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Put the simulation first, so that a parallel run does not end with one worker on it.

    The callbacks' tests go to one worker and the hooks' to another, so each imports torch once.
    """
    for item in items:
        if item.path.parent.name == "callbacks":
            item.add_marker(pytest.mark.xdist_group("callbacks"))
            item.add_marker(pytest.mark.callbacks)
        if item.path.parent.name == "hooks":
            item.add_marker(pytest.mark.xdist_group("hooks"))
        if item.path.parent.name == "hooks" and item.path.stem in ("test_loop", "test_trainer"):
            item.add_marker(pytest.mark.callbacks)
    items.sort(key=lambda item: item.path.parent.name != "simulation")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    files_by_reason: dict[str, Counter[str]] = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        _, _, reason = report.longrepr
        files_by_reason[reason.removeprefix("Skipped: ")][report.fspath] += 1
    if files_by_reason:
        terminalreporter.section("not tested", yellow=True)
    for reason, files in files_by_reason.items():
        terminalreporter.line(f"{files.total()} skipped, because {reason}")
        for file, count in sorted(files.items()):
            terminalreporter.line(f"  {count} in {file}")


@pytest.fixture
def no_fsync(monkeypatch):
    """For a test that writes hundreds of records."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def environment(tmp_path, root):
    """That of a machine with no Slurm."""
    return {"PATH": str(tmp_path), "HOME": str(tmp_path), "DUNSCAITH_ROOT": str(root)}


@pytest.fixture
def run(tmp_path, environment):
    def run(*argv, input=None, **variables):
        return run_command(argv, tmp_path, environment | variables, input)

    return run


@pytest.fixture
def scheduler(monkeypatch):
    """Stands in for Slurm in every job's way to it, within this process."""
    scheduler = MemoryScheduler()
    monkeypatch.setattr("dunscaith_slurm.adapter.SlurmAdapter.connect", lambda *_: scheduler)
    return scheduler


@pytest.fixture
def bench(tmp_path, monkeypatch, no_fsync):
    return Bench(tmp_path, monkeypatch)


@pytest.fixture
def jobs(root):
    """Four records that no scheduler made."""
    recovered = (60, 1800, "preempted", "pending"), (300, 1800, "node-lost", "pending"), SUCCESS
    return {
        "escalated": lived(root, (0, 5, "node-lost", "escalated"), start=ago(9), name=HOSTILE),
        "running": lived(root, RUNNING, start=ago(8), name="fit-b"),
        "recovered": lived(root, *recovered, start=ago(5), name="fit-a", nodes=2, gpusPerNode=4),
        "failed": lived(root, (0, 5, "non-zero-exit", "failed"), start=ago(1), name="eval"),
    }


@pytest.fixture
def listed(run, jobs):
    """Those of `jobs` that `list` shows with these flags."""

    def listed(*flags):
        names = {record.id: name for name, record in jobs.items()}
        return [names[row["id"]] for row in json.loads(run("list", "--json", *flags).stdout)]

    return listed
