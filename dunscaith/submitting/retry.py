"""Adds the rules that `--retry` asks for to a job."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dunscaith.errors import BadInputError
from dunscaith.policy.table import quickest_retry
from dunscaith.records.job import ResolvedJob
from dunscaith.spec.job import Job
from dunscaith.spec.reading.layers import Override, node_of
from dunscaith.spec.reading.mistakes import excerpt
from dunscaith.spec.rules import Recovery, Rule
from dunscaith.spec.spelling import suggest
from dunscaith.spec.words import Cause
from dunscaith.submitting.revise import Change

DEFAULT_BUDGET = 10
RULES = ("recovery", "rules")


def with_retries(job: Job, retries: Sequence[str]) -> Job:
    """Return the job with a rule for each CAUSE[,CAUSE][:BUDGET]. Raise BadInputError.

    A cause leaves the rule that covered it before, and a rule that is left with none goes.
    """
    if retries and job.sweep and job.sweep.template:
        template = replace(job.sweep.template, retries=tuple(retries))
        job = replace(job, sweep=replace(job.sweep, template=template))
    if retries and job.source:
        job = replace(job, source=job.source.with_flags([RULES]))
    return job.changed(lambda each: _with_rules(each, retries)) if retries else job


def _with_rules(job: Job, retries: Sequence[str]) -> Job:
    rules, implied = _added(job, job.file.recovery.rules, job.implied_rules, retries)
    file = job.file.model_copy(update={"recovery": Recovery(rules=tuple(rules))})
    return replace(job, file=file, implied_rules=implied)


def retrying(job: ResolvedJob, change: Change) -> Change:
    """Turn a change's retries into the rules that a job which has been submitted then has."""
    if not change.retries:
        return change
    if any(each.path[0] == "recovery" for each in change.overrides):
        raise BadInputError("--retry cannot go with another change of the rules; make one first")
    old = [Rule.model_validate(each.model_dump(mode="json")) for each in job.rules]
    rules = [each.model_dump(mode="json") for each in _added(job, old, 0, change.retries)[0]]
    override = Override(RULES, node_of(rules, "--retry"))
    return replace(change, overrides=[*change.overrides, override])


def _added(
    job: Job | ResolvedJob, old: Sequence[Rule], implied: int, retries: Sequence[str]
) -> tuple[list[Rule], int]:
    """Return the new rules, and how many are left of the first `implied` of the old."""
    rules = list(old)
    for new in (_rule(text, job) for text in retries):
        left = [tuple(cause for cause in rule.on if cause not in new.on) for rule in rules]
        implied = sum(map(bool, left[:implied]))
        rules = [r.model_copy(update={"on": on}) for r, on in zip(rules, left, strict=True) if on]
        rules.append(new)
    return rules, implied


def _rule(text: str, job: Job | ResolvedJob) -> Rule:
    found = re.fullmatch("([^:]+)(?::0*([1-9][0-9]{0,8}))?", text)
    if not found:
        raise BadInputError(
            "--retry takes CAUSE[,CAUSE][:BUDGET], with a budget of at least 1, such as "
            "--retry time-limit:30"
        )
    words = list(dict.fromkeys(word.strip() for word in found[1].split(",")))
    for word in words:
        if word not in tuple(Cause):
            raise BadInputError(
                f"--retry: {excerpt(word)} is no cause; {suggest(word, tuple(Cause))}"
            )
    causes = tuple(map(Cause, words))
    # Programs that were written for sbatch name their checkpoints by the job's id.
    is_batch = job.launch.is_batch if isinstance(job, Job) else job.is_batch
    action = quickest_retry(causes, job.resilience.spare_nodes, keeps_id=is_batch)
    if action is None:
        remedy = "give each its own --retry" if len(causes) > 1 else "leave it out"
        raise BadInputError(f"--retry: no one action can follow {' and '.join(causes)}; {remedy}")
    return Rule(on=causes, action=action, budget=int(found[2] or DEFAULT_BUDGET))
