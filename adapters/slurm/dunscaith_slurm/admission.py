"""Reads Slurm's answers on whether a job would be accepted, and whether it could ever start."""

import re
from collections.abc import Iterator, Mapping

from dunscaith.adapter import Shortfall, SubmitLimit
from dunscaith.errors import SchedulerError
from dunscaith.frozen import frozen
from dunscaith_slurm import sbatch
from dunscaith_slurm.commands import Answer
from dunscaith_slurm.site import read_fields, read_minutes

_START = re.compile(r"to start at .* using ([0-9]+) processors.*?(?: in partition (\S+))?$", re.M)
_NO_NODES = re.compile(
    r"Requested (node|partition) configuration|Required (node|partition) not available"
    r"|nodes are busy|Requested time limit|Job dependency problem|reservation"
)
_MEBIBYTES = {"": 1, "K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2, "P": 1024**3}

# Each QOS's fields, by its name.
QosRecords = Mapping[str, Mapping[str, str]]


@frozen
class Start:
    """What `sbatch --test-only` would give a job."""

    cpus: int
    partition: str | None


def read_start(answer: Answer) -> Start | None:
    found = _START.search(answer.err + answer.out)
    return Start(int(found[1]), found[2]) if found else None


def read_submit_limit(answer: Answer) -> SubmitLimit | None:
    """Find a submit limit in the `sbatch --test-only` of a job that Slurm has accepted before.

    The exit code does not settle it, since a site's wrapper may refuse with exit code 0.
    """
    if read_start(answer):
        return None
    message = answer.complaint if answer.err.strip() else " ".join(answer.out.split())[-300:]
    if limit := sbatch.SUBMIT_LIMIT.search(answer.err):
        return SubmitLimit(
            f"the site allows you no more jobs at a time ({limit[0]})", is_count=True
        )
    if answer.code is None or sbatch.is_transient(answer.err):
        raise SchedulerError(f"sbatch failed: {answer.complaint}")
    return None if _NO_NODES.search(answer.err) else SubmitLimit(message or "sbatch says nothing")


def lacks_nodes(answer: Answer) -> bool:
    return _NO_NODES.search(answer.err) is not None


def read_job(text: str) -> dict[str, str]:
    """Parse `scontrol show job`. A key's first value counts, since free text comes late."""
    job = dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", text, re.M)))
    if "JobId" not in job:
        raise SchedulerError("scontrol printed no job")
    return job


def shortfall(job: Mapping[str, str], names: list[str], text: str) -> Shortfall | None:
    """Return a QOS limit that a pending job does not meet, preferring a certain one.

    `names` are the QOS that apply to the job, the partition's first. `text` is their records as
    `scontrol show assoc_mgr` prints them.
    """
    found = dict(re.findall(r"^QOS=([^(\s]+)\((.*)", text, re.M))
    records = {name: read_fields(found[name]) for name in names if name in found}
    shortfalls = [*_below_minimum(job, records), *_above_max_wall(job, records)]
    return max(shortfalls, key=lambda each: each.is_certain, default=None)


def _below_minimum(job: Mapping[str, str], records: QosRecords) -> Iterator[Shortfall]:
    asked = amounts(job.get("ReqTRES") or job.get("TRES", ""))
    minimums = {name: amounts(record.get("MinTRESPJ", "")) for name, record in records.items()}
    for kind in dict.fromkeys(kind for each in minimums.values() for kind in each):
        binding = [name for name, each in minimums.items() if kind in each]
        missed = [name for name in binding if asked.get(kind, 0) < minimums[name][kind]]
        if missed:
            # Which of two outranks the other depends on a flag that is not shown.
            is_certain = missed == binding and not _may_be_rounded_up(kind, asked)
            written = records[missed[0]]["MinTRESPJ"]
            yield Shortfall(f"QOS {missed[0]} requires at least {written} of each job", is_certain)


def _above_max_wall(job: Mapping[str, str], records: QosRecords) -> Iterator[Shortfall]:
    asked = read_minutes(job.get("TimeLimit", ""))
    for name, record in records.items():
        if asked and (limit := record.get("MaxWallPJ", "")).isdecimal() and asked > int(limit):
            yield Shortfall(f"QOS {name} allows each job at most {limit} minutes", is_certain=False)


def _may_be_rounded_up(kind: str, asked: Mapping[str, float]) -> bool:
    """Tell whether the allocation may meet a minimum that the request misses.

    Slurm compares a minimum with what it allocates: whole cores, and GPUs of some type.
    """
    untyped, is_typed, _ = kind.partition(":")
    return kind in ("cpu", "mem", "billing") or bool(is_typed and untyped in asked)


def amounts(tres: str) -> dict[str, float]:
    found = re.findall(r"([^,=]+)=([0-9]+(?:\.[0-9]+)?)([KMGTP]?)", tres)
    return {kind: float(number) * _MEBIBYTES[unit] for kind, number, unit in found}
