"""Lists a job's pods. A pod is what runs on one of the job's nodes, for one role."""

from collections.abc import Sequence

from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith.records.lookup import refuse_sweep
from dunscaith.records.record import Record

# The role name shown for a job that has no roles.
ONLY_ROLE = "main"


@frozen
class Pod:
    record: Record
    name: str
    role: str
    replica: int
    # The index of the pod's part in the job, and of the pod's node within that part.
    part: int
    node_rank: int

    def node(self, attempt: int) -> str | None:
        claim = self.record.state.attempts[attempt - 1].claim
        nodes = claim.nodes[self.record.job_at(attempt).span(self.part)] if claim else ()
        return nodes[self.node_rank] if self.node_rank < len(nodes) else None


def pods_of(record: Record, attempt: int | None = None) -> list[Pod]:
    """List the pods of an attempt, by default of the current attempt."""
    refuse_sweep(record)
    job = record.job_at(attempt) if attempt else record.job
    return [
        Pod(record, f"{part.role or ONLY_ROLE}-{rank}", part.role or ONLY_ROLE, rank, at, rank)
        for at, part in enumerate(job.parts)
        for rank in range(part.nodes)
    ]


@frozen
class PodChoice:
    role: str | None = None
    replica: int | None = None
    pod: str | None = None

    def among(self, pods: Sequence[Pod]) -> list[Pod]:
        """Return the pods that match, or raise BadInputError if none does."""
        chosen = [
            each
            for each in pods
            if self.role in (None, each.role)
            and self.replica in (None, each.replica)
            and self.pod in (None, each.name)
        ]
        if not chosen:
            names = ", ".join(each.name for each in pods[:20]) + (", ..." if len(pods) > 20 else "")
            raise BadInputError(f"there is no such pod; there are {names or 'none yet'}")
        return chosen
