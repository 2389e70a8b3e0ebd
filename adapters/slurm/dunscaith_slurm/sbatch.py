"""Reads sbatch's answer: a job, a refusal, or neither."""

import re

from dunscaith.adapter import Handle, Rebuff, SubmitError
from dunscaith_slurm.commands import Answer

_JOB = re.compile(
    r"^(?:Submitted batch job )?([0-9]+)(?:(?:;| on cluster )([\w.-]+))?\s*$", re.MULTILINE
)
_UNCLEAR = re.compile(
    r"timed out|Zero Bytes|\((send|receive|shutdown) failure\)|Unexpected message"
    r"|Protocol authentication error"
)
SUBMIT_LIMIT = re.compile(r"\w*(Max|Grp)SubmitJob\w*")
_BUSY = re.compile(
    r"\(connect failure\)|standby mode|Resource temporarily unavailable|try again|retry"
    r"|MaxJobCount|System submissions disabled"
)
_REFUSED = re.compile(
    r"Requested (node|partition) configuration|Requested time limit|Job dependency problem"
    r"|[Ii]nvalid|too long|violates accounting/QOS policy|can not be satisfied|not permitted"
    r"|[Aa]ccess(/permission)? denied|not available|More processors requested|specification"
    r"|Node count|unrecognized option|ambiguous|requires an argument|doesn't allow an argument"
    r"|cli_filter|Unspecified error|Unable to open file|mutually exclusive"
)
_FILTERED = (
    "; the site's submit filter refuses it, and `dunscaith doctor --probe` looks for a job that "
    "it accepts"
)


def read_answer(answer: Answer, cluster: str | None) -> Handle:
    """Return the job that sbatch created, or raise SubmitError."""
    jobs = set(_JOB.findall(answer.out))
    if answer.code == 0 and len(jobs) == 1:
        number, elsewhere = jobs.pop()
        return Handle(id=number, cluster=None if elsewhere in ("", cluster) else elsewhere)
    if answer.code == 0:
        raise SubmitError(Rebuff.UNCLEAR, "sbatch printed no clear job id")
    raise SubmitError(_rebuff(answer, bool(jobs)), explained(answer))


def explained(answer: Answer) -> str:
    """Return sbatch's errors, with a hint if a submit filter refused the job without a reason."""
    return answer.complaint + (_FILTERED if "Unspecified error" in answer.err else "")


def is_transient(errors: str) -> bool:
    return bool(_UNCLEAR.search(errors) or _BUSY.search(errors))


def is_refusal(answer: Answer) -> bool:
    """Tell whether `sbatch --test-only` refused a job. Its errors lack the prefix "sbatch:"."""
    is_busy = is_transient(answer.err) or SUBMIT_LIMIT.search(answer.err)
    return not is_busy and _REFUSED.search(answer.err) is not None


def _rebuff(answer: Answer, printed_id: bool) -> Rebuff:
    """Classify a failed sbatch. Any error not known to be a refusal may have left a job behind."""
    errors = "\n".join(line for line in answer.err.splitlines() if line.startswith("sbatch:"))
    if printed_id or answer.code is None or answer.code < 0 or _UNCLEAR.search(errors):
        return Rebuff.UNCLEAR
    if _BUSY.search(errors) or SUBMIT_LIMIT.search(errors):
        return Rebuff.BUSY
    return Rebuff.REFUSED if _REFUSED.search(errors) else Rebuff.UNCLEAR
