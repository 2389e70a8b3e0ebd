"""Collect what `policy.nodes` needs to say which nodes a job should stay away from."""

from dunscaith.policy.evidence import Ending, TaskReport
from dunscaith.policy.nodes import BadNodes, bad_nodes
from dunscaith.records.record import Record
from dunscaith.records.reports import read_reports
from dunscaith.records.state import JobState


def find_bad_nodes(record: Record) -> BadNodes:
    ends = [attempt.end for attempt in record.state.since_opening if attempt.end]
    return bad_nodes([(end.ending, _reports(record, end.attempt, end.ending)) for end in ends])


def bad_in_allocation(state: JobState) -> set[str]:
    """Return the nodes that have been lost or found unhealthy in the current allocation."""
    here = (state.attempt.token, state.attempt.restarts)
    ends = [each.end for each in state.attempts if (each.token, each.restarts) == here]
    return {node for end in ends if end for node in end.ending.bad_nodes}


def _reports(record: Record, attempt: int, ending: Ending) -> tuple[TaskReport, ...]:
    """Read the tasks' reports, if the first failure only followed another node's."""
    needed = ending.failure is not None and ending.failure.follows_peer
    return read_reports(record, attempt).tasks if needed else ()
