"""dunscaith events"""

import click

from dunscaith.cli import options
from dunscaith.cli.text import clock, show, show_json
from dunscaith.engine.describe import describe_idle
from dunscaith.records import events as e
from dunscaith.records.lookup import find_job


@click.command()
@options.job_argument
@options.json_option
@options.root_option
def events(job: str, as_json: bool) -> None:
    """Show all that has been recorded of a job.

    \b
    Example: dunscaith events llama
    """
    numbered = list(enumerate(find_job(options.host().root, job).events, 1))
    if as_json:
        show_json([{"number": n, **event.model_dump(mode="json")} for n, event in numbered])
    else:
        show(
            *(
                f"{n:>3}  {clock(each.at)}  {each.by.role:<10}  {sentence(each)}"
                for n, each in numbered
            )
        )


def sentence(event: e.Event) -> str:
    """Describe an event in one line."""
    match event:
        case e.Opened():
            return "opened"
        case e.Voided():
            return "an opening that was never completed is void"
        case e.Intended():
            return _intended(event)
        case e.Submitted():
            return f"{'adopted' if event.adopted else 'queued as'} job {event.handle.id}"
        case e.NotSubmitted():
            return f"not submitted ({event.rebuff}): {event.message}"
        case e.Claimed():
            nodes = ", ".join(event.nodes)
            return f"attempt {event.attempt} starts in job {event.handle.id} on {nodes}"
        case e.TurnedAway():
            return f"job {event.handle.id} was not let start: {event.reason}"
        case e.Missing():
            return "the attempt's job is over; waiting for evidence of why"
        case e.Found():
            return "the attempt's job is waiting or running after all"
        case e.Ended():
            return _ended(event)
        case e.Requeued():
            return "requeued"
        case e.Widened():
            return f"the next attempt needs a new job: {event.reason}"
        case e.Noticed():
            return f"{event.cause}: {event.detail}"
        case e.Idled():
            return describe_idle(event.idle_gpus, event.gpus, event.seconds)
        case e.Escalated():
            return f"escalated: {event.reason}"
        case e.Cancelled():
            return event.reason
        case e.HoldAsked():
            return "its owner asked for a hold"
        case e.ReleaseAsked():
            return "its owner asked for a release"
        case e.HoldSet():
            return "held in the queue" if event.held else "released in the queue"
        case e.Reopened():
            return "reopened by its owner, with fresh budgets"
        case e.Prepared():
            return "prepareJob has succeeded"
        case e.Pruned():
            return "about to be deleted"
        case e.Notifying():
            return f"telling people of event {event.change}"
        case e.Notified():
            return f"not told: {event.error}" if event.error else f"told of event {event.change}"
        case e.Cleared():
            return "it need wait no longer"
        case e.Changed():
            return f"changed{' at once' if event.now else ''}: {event.summary or 'nothing'}"
        case e.MembersResubmitted():
            return f"{len(event.turns)} of its members are to run again"
        case e.MembersAdded():
            return f"members were added: {len(event.turns)}"
        case e.SweepEnded():
            return f"{event.state}: {event.reason}"
        case e.PackStarted():
            return f"the pack in job {event.handle.id} starts on {event.node}"
        case e.PackClosed():
            return f"the pack in job {event.handle.id} takes no more members: {event.reason}"
        case e.FormatRaised():
            return f"it now needs a dunscaith that knows format {event.format}"
        case e.Uploading():
            return f"uploading the outputs of attempt {event.attempt}"
        case e.Uploaded():
            return f"not uploaded: {event.error}" if event.error else "uploaded"


def _intended(event: e.Intended) -> str:
    clauses = [
        "submitting a follow-up job" if event.follow_up else "submitting",
        f"a pack for {event.pack.size} members at a time" if event.pack else "",
        f"after job {event.after.id}" if event.after else "",
        f"after job {' or '.join(each.id for each in event.awaits)}" if event.awaits else "",
        f"to start in {event.delay_seconds}s" if event.delay_seconds else "",
        f"without {', '.join(event.exclude)}" if event.exclude else "",
        "held" if event.held else "",
    ]
    return ", ".join(filter(None, clauses))


def _ended(event: e.Ended) -> str:
    ending, decision = event.ending, event.decision
    rule = "" if decision.rule is None else f" by rule {decision.rule}"
    note = f" ({decision.note})" if decision.note else ""
    cause = f"{ending.cause}: " if ending.cause else ""
    then = f"{decision.action or decision.state}{rule}{note}"
    return f"attempt {event.attempt} ended: {cause}{ending.detail} -> {then}"
