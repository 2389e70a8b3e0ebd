"""Which nodes an attempt uses, and which it stays away from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dunscaith.policy.evidence import Ending, Outcome, TaskReport
from dunscaith.spec.words import Cause

CRASHES = frozenset({Cause.NON_ZERO_EXIT, Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED})


@dataclass(frozen=True)
class BadNodes:
    """Each list has the latest offender first."""

    # Lost, or failed the health check.
    broken: tuple[str, ...] = ()
    # To blame in two attempts running, which a bug in the command can also cause.
    suspect: tuple[str, ...] = ()


def bad_nodes(endings: Sequence[tuple[Ending, Sequence[TaskReport]]]) -> BadNodes:
    """Judge the nodes by a job's endings, oldest first. Reports count only for a peer's error."""
    broken = [node for ending, _ in endings for node in ending.bad_nodes]
    blamed = [_blamed(ending, tasks) for ending, tasks in endings]
    suspect = [node for nodes, again in pairwise(blamed) for node in nodes if node in again]
    return BadNodes(tuple(dict.fromkeys(reversed(broken))), tuple(dict.fromkeys(reversed(suspect))))


def hung_nodes(tasks: Sequence[TaskReport]) -> tuple[str, ...]:
    """Those with a worker that neither finished nor failed. If most have one, that says nothing."""
    hung = {task.node: None for task in tasks if task.outlived or task.outcome is Outcome.KILLED}
    return tuple(hung) if 2 * len(hung) <= len({task.node for task in tasks}) else ()


def _blamed(ending: Ending, tasks: Sequence[TaskReport]) -> tuple[str, ...]:
    """A rank that gave up on a peer is a victim, unless all its peers are on its node."""
    if ending.failure is None or ending.cause not in CRASHES:
        return ()
    alone = {task.node for task in tasks} == {ending.failure.node}
    return (
        hung_nodes(tasks) if ending.failure.follows_peer and not alone else (ending.failure.node,)
    )


def choose(allocated: Sequence[str], count: int, bad: BadNodes, supervisor: str) -> tuple[str, ...]:
    """The best `count` nodes of an allocation to run on.

    A one-node job with spares runs away from its supervisor, so that each notices the other's loss.
    """

    def flaws(node: str) -> tuple[bool, ...]:
        return node in bad.broken, node in bad.suspect, (node == supervisor) == (count == 1)

    chosen = set(sorted(allocated, key=flaws)[:count])
    return tuple(node for node in allocated if node in chosen)


def shape(usable: Collection[str], count: int, spares: int, bad: BadNodes) -> tuple[list[str], int]:
    """The nodes to exclude from a new allocation, and how many spares to ask for.

    Neither may keep the job from starting on the nodes that are up. A broken node costs a spare,
    a suspect one does not.
    """
    room = max(len(usable) - count, 0)
    broken = [node for node in bad.broken if node in usable][:room]
    spares = min(spares, room - len(broken))
    suspect = [node for node in bad.suspect if node in usable and node not in bad.broken]
    return broken + suspect[: room - len(broken) - spares], spares
