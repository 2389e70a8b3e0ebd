"""What the batch script gave its supervisor, kept for the successor that may take its place."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from dunscaith.engine.host import Host
from dunscaith.records.events import Claimed
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.supervisor.attempt.srun import PartCommand

# So many shims try to take over: enough that one can, and no crowd.
MOST_HEIRS = 3


class Batch(NamedTuple):
    commands: list[PartCommand]
    environ: dict[str, str]


def heirs(host: Host, job: ResolvedJob, claim: Claimed) -> list[int]:
    """The tasks whose shims start a successor when they lose the supervisor."""
    if not (job.policy.takes_over and host.adapter(job.adapter).survives_first_node):
        return []
    others = [at for at, node in enumerate(claim.nodes) if node != claim.supervisor_node]
    return [at * job.tasks_per_node for at in others[:MOST_HEIRS]]


def write_batch(record: Record, token: str, commands: Sequence[PartCommand]) -> None:
    content = {"commands": json.dumps(commands), "environ": json.dumps(dict(os.environ))}
    record.write_private(record.paths.batch(token), content)


def read_batch(record: Record, token: str) -> Batch:
    content = record.read_private(record.paths.batch(token))
    commands = [PartCommand(*each) for each in json.loads(content["commands"])]
    return Batch(commands, json.loads(content["environ"]))
