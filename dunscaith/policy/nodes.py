"""Chooses the nodes that an attempt uses, and the nodes that it avoids."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from dunscaith.frozen import frozen
from dunscaith.policy.evidence import Blame, Ending, Failure, Outcome, TaskReport
from dunscaith.policy.hangs import Hang
from dunscaith.spec.words import Cause

CRASHES = frozenset({Cause.NON_ZERO_EXIT, Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED})


@frozen
class BadNodes:
    """The nodes to avoid, each list with the most recent first."""

    # Lost, failed the health check, or gave this job an error that is a node's fault.
    broken: tuple[str, ...] = ()
    # Waited for in a hang, blamed in two attempts in a row, or at one end of a bad link.
    suspect: tuple[str, ...] = ()
    # Gave this job, or lately another job of the root, an error that is a node's fault.
    faulty: tuple[str, ...] = ()


def bad_nodes(
    endings: Sequence[tuple[Ending, Sequence[TaskReport]]], hangs: Sequence[Hang] = ()
) -> BadNodes:
    """Find the bad nodes in a job's endings, which are given oldest first.

    An ending's task reports are used only if its failure followed the loss of a peer.
    """
    broken = [node for ending, _ in endings for node in ending.bad_nodes]
    blamed = [_blamed(ending, tasks) for ending, tasks in endings]
    suspect = [node for nodes, again in pairwise(blamed) for node in nodes if node in again]
    suspect += [node for hang in hangs for node in hang.nodes]
    suspect += [node for ending, tasks in endings for node in _ends_of_link(ending, tasks)]
    return BadNodes(tuple(dict.fromkeys(reversed(broken))), tuple(dict.fromkeys(reversed(suspect))))


def broken_nodes(endings: Sequence[Ending]) -> list[str]:
    """List a node for each time that one of a job's attempts found it lost or broken.

    An error or a failed health check that met the job wherever it ran is the job's own.
    """
    lost = [node for each in endings if each.cause is Cause.NODE_LOST for node in each.bad_nodes]
    faults = [each for each in endings if each.cause in CRASHES and each.bad_nodes]
    faulty = [node for each in faults for node in each.bad_nodes]
    has_followed = len({*faulty}) > 1 and faults[-1] is endings[-1]
    return lost if has_followed else lost + faulty


def at_fault(first: Failure, tasks: Sequence[TaskReport]) -> tuple[str, ...]:
    """Return the first failure's node, if its error is that node's fault.

    An error that a program can cause is not, if another node has given it too.
    """
    if first.symptom is None or first.symptom.kind is Blame.LINK:
        return ()
    alike = {task.node for task in tasks if task.failure and task.failure.symptom == first.symptom}
    return (first.node,) if first.symptom.kind is Blame.HARDWARE or len(alike) < 2 else ()


def hung_nodes(tasks: Sequence[TaskReport]) -> tuple[str, ...]:
    """Return the nodes with a worker that neither finished nor failed.

    If most nodes have such a worker, that singles none out, and the result is empty.
    """
    hung = {task.node: None for task in tasks if task.outlived or task.outcome is Outcome.KILLED}
    return tuple(hung) if 2 * len(hung) <= len({task.node for task in tasks}) else ()


def _ends_of_link(ending: Ending, tasks: Sequence[TaskReport]) -> tuple[str, ...]:
    """Return the nodes that may be at either end of a bad link, if no rank failed by itself."""
    failures = (task.failure for task in tasks if task.failure and ending.cause in CRASHES)
    ends = [each.node for each in failures if each.symptom and each.symptom.kind is Blame.LINK]
    return (*hung_nodes(tasks), *ends) if ends else ()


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
        is_misplaced = (node == supervisor) == (count == 1)
        return node in bad.broken, node in bad.faulty, node in bad.suspect, is_misplaced

    chosen = set(sorted(allocated, key=flaws)[:count])
    return tuple(node for node in allocated if node in chosen)


def shape(usable: Collection[str], count: int, spares: int, bad: BadNodes) -> tuple[list[str], int]:
    """Return the nodes to exclude from a new allocation, and how many spares to ask for.

    Neither may keep the job from starting on the nodes that are up. Excluding a broken node can
    cost a spare, and excluding any other cannot.
    """
    room = max(len(usable) - count, 0)
    broken = [node for node in bad.broken if node in usable][:room]
    spares = min(spares, room - len(broken))
    doubtful = dict.fromkeys((*bad.faulty, *bad.suspect))
    others = [node for node in doubtful if node in usable and node not in bad.broken]
    return broken + others[: room - len(broken) - spares], spares
