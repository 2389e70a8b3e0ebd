"""Store an attempt's end, or a cancel, in Slurm job names while the record cannot be written.

A note goes on each of the job's runs that is still in the queue. The accounts then keep that of the
attempt's run. Where there are none, the follow-up job keeps its own for as long as it waits.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import parse_qsl

from dunscaith.adapter import Run, Scheduler
from dunscaith.engine.context import Caller, Context
from dunscaith.engine.host import Host
from dunscaith.engine.observing.stop_race import base_evidence, is_overtaken
from dunscaith.engine.queue_view import QueueView, ask_scheduler, is_pending_or_running
from dunscaith.errors import DunscaithError, SchedulerError
from dunscaith.policy.classify import classify, in_brief
from dunscaith.policy.evidence import Note, SupervisorReport
from dunscaith.policy.pack_notes import with_member
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.records.state import JobState


def leave_note(host: Host, record: Record, runs: Sequence[Run], note: Note) -> list[Run]:
    """Store a note with each pending or running job in `runs`. Return those that took it."""
    scheduler, noted = host.scheduler(record), list[Run]()
    if (member := record.job.member) and member.packed:
        return [run for run in runs if _leave_with_pack(scheduler, run, member.index, note)]
    for run in filter(is_pending_or_running, runs):
        submission = record.state.submissions.get(run.token)
        if submission and (submission.intent.follow_up or submission.intent.pack):
            name, roles = (
                f"{record.job.name}.{'pack' if submission.intent.pack else 'follow-up'}",
                0,
            )
        else:
            name, roles = record.job.name, len(record.job.roles)
        with suppress(SchedulerError):
            scheduler.leave_note(run, name, roles, note.text)
            noted.append(run)
    return noted


def _leave_with_pack(scheduler: Scheduler, run: Run, index: int, note: Note) -> bool:
    """Add a member's note to those on its pack, where another member may overwrite it."""
    with suppress(SchedulerError):
        pack = QueueView(scheduler.queue(run.handle.cluster)).run(run.handle, run.token)
        if pack and is_pending_or_running(pack):
            if (text := with_member(pack.note, index, note)) != pack.note:
                scheduler.leave_note(pack, "pack", 0, text)
            return True
    return False


def note_ending(
    host: Host, record: Record, claim: Claimed, report: SupervisorReport
) -> Note | None:
    """Store the attempt's end in a note, and return it, or None if that needs a retry."""
    view = ask_scheduler(host, [record])[record.id]
    run = view.run(claim.handle, claim.token)
    here = run is not None and run.restarts == claim.restarts
    signs = (*report.signs, *((run.signs if here else run.earlier_signs) if run else ()))
    context = Context(host, record, view, Caller(witnessed=claim.attempt))
    evidence = replace(
        base_evidence(record.job, claim),
        tasks=report.tasks,
        supervisor=report,
        signs=signs,
        in_queue=here,
    )
    evidence = replace(evidence, overtaken=is_overtaken(context, evidence, run))
    if view.error or (ending := classify(evidence)).inferred or is_cancelled(view, record.state):
        return None
    note = in_brief(claim.attempt, ending, evidence)
    with suppress(DunscaithError, OSError):
        if len(leave_note(host, record, view.runs, note)) == sum(
            map(is_pending_or_running, view.runs)
        ):
            return note
    return None


def is_cancelled(view: QueueView, state: JobState) -> bool:
    """Tell whether a note says that the owner has cancelled the job since it was last opened."""
    return any(note.by_owner and note.attempt >= state.first_attempt for note in _notes(view))


def note_on(view: QueueView, attempt: int) -> Note | None:
    return next((n for n in _notes(view) if n.attempt == attempt and not n.by_owner), None)


def _notes(view: QueueView) -> Iterator[Note]:
    for run in (*view.runs, *view.past):
        if run.note:
            with suppress(ValueError):
                yield Note.model_validate(dict(parse_qsl(run.note)))
