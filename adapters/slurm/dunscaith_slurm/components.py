"""Joins the rows of a heterogeneous job, one for each component, into one run."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dunscaith.adapter import Phase, Run
from dunscaith.spec.words import Cause


def position(name: str, token: str) -> int:
    """Read a component's position from the +N after the token in its name. The leader's is 0."""
    match = re.match(r"\+([0-9]+)", name.rpartition(token)[2])
    return int(match[1]) if match else 0


def join(runs: Sequence[Run], positions: Sequence[int], by_restarts: bool) -> list[Run]:
    """Merge each component's run into its leader's, within one restart if `by_restarts`.

    A component whose leader Slurm has forgotten stays in the list, so that it can be cancelled.
    """
    if not any(positions):
        return list(runs)
    leaders = defaultdict(list)
    joined = [run for run, at in zip(runs, positions, strict=True) if not at]
    for index, run in enumerate(joined):
        leaders[run.token, run.restarts if by_restarts else 0].append(index)
    for _, index in sorted((at, index) for index, at in enumerate(positions) if at):
        run = runs[index]
        # Duplicate jobs share a token. Slurm numbers a job's components upward from its leader.
        found = leaders[run.token, run.restarts if by_restarts else 0]
        if (at := min(found, key=lambda at: _id_distance(joined[at], run), default=None)) is None:
            joined.append(run)
        else:
            joined[at] = _merge(joined[at], run)
    return joined


def _id_distance(leader: Run, component: Run) -> int:
    return (int(component.handle.id) - int(leader.handle.id)) % 2**32


def _merge(leader: Run, other: Run) -> Run:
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
