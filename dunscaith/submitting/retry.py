"""Adds the rules that `--retry` asks for to a job."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dunscaith.errors import BadInputError
from dunscaith.policy.table import quickest_retry
from dunscaith.spec.job import Job
from dunscaith.spec.reading.mistakes import excerpt
from dunscaith.spec.rules import Recovery, Rule
from dunscaith.spec.spelling import suggest
from dunscaith.spec.words import Cause

DEFAULT_BUDGET = 10


def with_retries(job: Job, retries: Sequence[str]) -> Job:
    """Return the job with a rule for each CAUSE[,CAUSE][:BUDGET]. Raise BadInputError.

    A cause leaves the rule that covered it before, and a rule that is left with none goes.
    """
    if retries and job.sweep and job.sweep.template:
        template = replace(job.sweep.template, retries=tuple(retries))
        job = replace(job, sweep=replace(job.sweep, template=template))
    if retries and job.source:
        job = replace(job, source=job.source.with_flags([("recovery", "rules")]))
    return job.changed(lambda each: _with_rules(each, retries)) if retries else job


def _with_rules(job: Job, retries: Sequence[str]) -> Job:
    rules, implied = list(job.file.recovery.rules), job.implied_rules
    for new in (_rule(text, job) for text in retries):
        left = [tuple(cause for cause in rule.on if cause not in new.on) for rule in rules]
        implied = sum(map(bool, left[:implied]))
        rules = [r.model_copy(update={"on": on}) for r, on in zip(rules, left, strict=True) if on]
        rules.append(new)
    file = job.file.model_copy(update={"recovery": Recovery(rules=tuple(rules))})
    return replace(job, file=file, implied_rules=implied)


def _rule(text: str, job: Job) -> Rule:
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
    action = quickest_retry(causes, job.resilience.spare_nodes, keeps_id=job.launch.is_batch)
    if action is None:
        remedy = "give each its own --retry" if len(causes) > 1 else "leave it out"
        raise BadInputError(f"--retry: no one action can follow {' and '.join(causes)}; {remedy}")
    return Rule(on=causes, action=action, budget=int(found[2] or DEFAULT_BUDGET))
