"""A heterogeneous job has a row for each component. The engine sees one run."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dunscaith.adapter import Phase, Run
from dunscaith.spec.words import Cause


def position(name: str, token: str) -> int:
    """Each component but the first has its position after the token."""
    match = re.match(r"\+([0-9]+)", name.rpartition(token)[2])
    return int(match[1]) if match else 0


def join(runs: Sequence[Run], positions: Sequence[int], by_restarts: bool) -> list[Run]:
    """A component whose leader Slurm has forgotten stays, so that it can be cancelled."""
    if not any(positions):
        return list(runs)
    leaders = defaultdict(list)
    joined = [run for run, at in zip(runs, positions, strict=True) if not at]
    for index, run in enumerate(joined):
        leaders[run.token, run.restarts * by_restarts].append(index)
    for _, index in sorted((at, index) for index, at in enumerate(positions) if at):
        run = runs[index]
        # Twins share a token. Slurm numbers a job's components upward from its leader.
        found = leaders[run.token, run.restarts * by_restarts]
        if (at := min(found, key=lambda at: _gap(joined[at], run), default=None)) is None:
            joined.append(run)
        else:
            joined[at] = _with(joined[at], run)
    return joined


def _gap(leader: Run, component: Run) -> int:
    return (int(component.handle.id) - int(leader.handle.id)) % 2**32


def _with(leader: Run, other: Run) -> Run:
    phase = leader.phase
    if phase is Phase.ENDED and other.phase in (Phase.RUNNING, Phase.ENDING):
        phase = Phase.ENDING
    elif phase is Phase.RUNNING and other.phase is Phase.PENDING:
        phase = Phase.PENDING
    # Slurm cancels the other components whenever the leader ends.
    signs = tuple(sign for sign in other.signs if sign.cause is not Cause.CANCELLED)
    waiting = (
        other
        if (other.blocked, other.passed_over) > (leader.blocked, leader.passed_over)
        else leader
    )
    return replace(
        leader,
        phase=phase,
        nodes=leader.nodes + other.nodes,
        reason=waiting.reason,
        blocked=waiting.blocked,
        passed_over=waiting.passed_over,
        holder=leader.holder or other.holder,
        signs=leader.signs + signs,
    )
