"""Ends every run by saying what was skipped, and why."""

from collections import Counter, defaultdict

import pytest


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
