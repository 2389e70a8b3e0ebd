"""Chooses the nodes that an attempt uses, and the nodes that it avoids."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dunscaith.policy.evidence import Ending, Outcome, TaskReport
from dunscaith.spec.words import Cause

CRASHES = frozenset({Cause.NON_ZERO_EXIT, Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED})


@dataclass(frozen=True)
class BadNodes:
    """The nodes to avoid, each list with the most recent first."""

    # Lost, or failed the health check.
    broken: tuple[str, ...] = ()
    # Waited for in a hang, or blamed in two attempts in a row. A bug can also cause either.
    suspect: tuple[str, ...] = ()


def bad_nodes(endings: Sequence[tuple[Ending, Sequence[TaskReport]]]) -> BadNodes:
    """Find the bad nodes in a job's endings, which are given oldest first.

    An ending's task reports are used only if its failure followed the loss of a peer.
    """
    broken = [node for ending, _ in endings for node in ending.bad_nodes]
    blamed = [_blamed(ending, tasks) for ending, tasks in endings]
    suspect = [node for nodes, again in pairwise(blamed) for node in nodes if node in again]
    suspect += (node for ending, _ in endings if ending.hang for node in ending.hang.nodes)
    return BadNodes(tuple(dict.fromkeys(reversed(broken))), tuple(dict.fromkeys(reversed(suspect))))


def hung_nodes(tasks: Sequence[TaskReport]) -> tuple[str, ...]:
    """Return the nodes with a worker that neither finished nor failed.

    If most nodes have such a worker, that singles none out, and the result is empty.
    """
    hung = {task.node: None for task in tasks if task.outlived or task.outcome is Outcome.KILLED}
    return tuple(hung) if 2 * len(hung) <= len({task.node for task in tasks}) else ()


def _blamed(ending: Ending, tasks: Sequence[TaskReport]) -> tuple[str, ...]:
    """Return the nodes to blame for a crash.

    A rank that failed while waiting for a peer is not to blame, unless all its peers share its
    node.
    """
    if ending.failure is None or ending.cause not in CRASHES:
        return ()
    alone = {task.node for task in tasks} == {ending.failure.node}
    return (
        hung_nodes(tasks) if ending.failure.follows_peer and not alone else (ending.failure.node,)
    )


def choose(allocated: Sequence[str], count: int, bad: BadNodes, supervisor: str) -> tuple[str, ...]:
    """Choose the best `count` nodes of an allocation to run on.

    A one-node job with spares avoids the supervisor's node, so that each notices the other's loss.
    """

    def flaws(node: str) -> tuple[bool, ...]:
        return node in bad.broken, node in bad.suspect, (node == supervisor) == (count == 1)

    chosen = set(sorted(allocated, key=flaws)[:count])
    return tuple(node for node in allocated if node in chosen)


def shape(usable: Collection[str], count: int, spares: int, bad: BadNodes) -> tuple[list[str], int]:
    """Return the nodes to exclude from a new allocation, and how many spares to ask for.

    Neither may keep the job from starting on the nodes that are up. Excluding a broken node can
    cost a spare, and excluding a suspect node cannot.
    """
    room = max(len(usable) - count, 0)
    broken = [node for node in bad.broken if node in usable][:room]
    spares = min(spares, room - len(broken))
    suspect = [node for node in bad.suspect if node in usable and node not in bad.broken]
    return broken + suspect[: room - len(broken) - spares], spares
