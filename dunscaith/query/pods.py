"""A job's pods: what runs on one of its nodes, for one role."""

from collections.abc import Sequence
from dataclasses import dataclass

from dunscaith.errors import BadInputError
from dunscaith.records.lookup import refuse_sweep
from dunscaith.records.record import Record

# The role of a job that has none.
ONLY_ROLE = "main"


@dataclass(frozen=True)
class Pod:
    record: Record
    name: str
    role: str
    replica: int
    # Its part's position in the job, and its own in that part.
    part: int
    node_rank: int

    def node(self, attempt: int) -> str | None:
        claim = self.record.state.attempts[attempt - 1].claim
        nodes = claim.nodes[self.record.job_at(attempt).span(self.part)] if claim else ()
        return nodes[self.node_rank] if self.node_rank < len(nodes) else None


def pods_of(record: Record, attempt: int | None = None) -> list[Pod]:
    """By default those of the current attempt."""
    refuse_sweep(record)
    job = record.job_at(attempt) if attempt else record.job
    return [
        Pod(record, f"{part.role or ONLY_ROLE}-{rank}", part.role or ONLY_ROLE, rank, at, rank)
        for at, part in enumerate(job.parts)
        for rank in range(part.nodes)
    ]


@dataclass(frozen=True)
class PodChoice:
    role: str | None = None
    replica: int | None = None
    pod: str | None = None

    def among(self, pods: Sequence[Pod]) -> list[Pod]:
        chosen = [
            each
            for each in pods
            if self.role in (None, each.role)
            and self.replica in (None, each.replica)
            and self.pod in (None, each.name)
        ]
        if not chosen:
            names = ", ".join(each.name for each in pods[:20]) + ", ..." * (len(pods) > 20)
            raise BadInputError(f"there is no such pod; there are {names or 'none yet'}")
        return chosen
