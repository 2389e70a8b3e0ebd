"""Collect what `policy.nodes` needs to say which nodes a job should stay away from."""

from dataclasses import replace

from dunscaith.engine.context import Context
from dunscaith.policy.evidence import Ending, TaskReport
from dunscaith.policy.faults import believed
from dunscaith.policy.nodes import BadNodes, bad_nodes
from dunscaith.records.faults import read_faults
from dunscaith.records.record import Record
from dunscaith.records.reports import read_hangs, read_reports
from dunscaith.records.state import Attempt, JobState


def find_bad_nodes(context: Context, latest: Ending | None = None) -> BadNodes:
    """Find the job's own bad nodes and the root's. `latest` is an ending not yet recorded."""
    record, attempts = context.record, context.state.since_opening
    endings = [(each.number, ending) for each in attempts if (ending := _ending(each, latest))]
    reported = [(ending, _reports(record, number, ending)) for number, ending in endings]
    own = bad_nodes(reported, read_hangs(record, endings))
    met = [node for _, ending in reversed(endings) for node in ending.faulty_nodes]
    listed = [each.node for each in believed(read_faults(context.host.root, context.job.cluster))]
    return replace(own, faulty=tuple(dict.fromkeys(met + listed)))


def bad_in_allocation(state: JobState) -> set[str]:
    """Return the nodes that have been lost or found unhealthy in the current allocation."""
    here = (state.attempt.token, state.attempt.restarts)
    ends = [each.end for each in state.attempts if (each.token, each.restarts) == here]
    return {node for end in ends if end for node in unusable_nodes(end.ending)}


def unusable_nodes(ending: Ending) -> set[str]:
    return {*ending.bad_nodes} - {*ending.faulty_nodes}


def _ending(attempt: Attempt, latest: Ending | None) -> Ending | None:
    return attempt.end.ending if attempt.end else latest


def _reports(record: Record, attempt: int, ending: Ending) -> tuple[TaskReport, ...]:
    """Read the tasks' reports, if the first failure only followed another node's."""
    needed = ending.failure is not None and ending.failure.follows_peer
    return read_reports(record, attempt).tasks if needed else ()
