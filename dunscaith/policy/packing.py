"""Decides how large and how long a sweep's next pack is, and which members may start in one.

A *pack* is one allocation in which members run as job steps. It is only sized here: the scheduler
chooses each step's CPUs and GPUs.
"""

from dataclasses import replace
from datetime import timedelta
from math import ceil

from dunscaith.frozen import frozen
from dunscaith.policy.fact import Stored

MINUTE = timedelta(minutes=1)
# A pack asks for no more than this, unless one member does.
LONGEST_PACK = timedelta(days=1)
# What a pack allows for its own start, and for each member's.
PACK_MARGIN, MEMBER_MARGIN = MINUTE, timedelta(seconds=5)
# A member with no time limit of its own starts while this share of the pack's time is left.
UNLIMITED_SHARE = 0.9
# A member that a rule would carry on starts with this share of its limit left, or this much.
WORTHWHILE_SHARE, WORTHWHILE = 1 / 4, timedelta(minutes=10)
# Each running member takes a thread and a few open files of one process.
MOST_PER_NODE = 128


class Pack(Stored):
    """What a pack asks for. It runs the members of one `kind`, which all ask for the same."""

    kind: str
    nodes: int
    per_node: int
    # The least CPUs of each member, in whole cores.
    cpus: int
    # Mebibytes for each node, or None for the site's default.
    memory: int | None
    # Zero if the members have no time limit.
    time_limit: timedelta
    # The members name no memory, and divide what a job of its own would have given each one.
    splits_memory: bool = False

    @property
    def size(self) -> int:
        """The number of members that run at once."""
        return self.nodes * self.per_node


@frozen
class Room:
    """What a site has for members of one kind. A limit is None where there is none."""

    per_node: int
    nodes: int
    # Each member's CPUs and mebibytes, and the mebibytes of a node.
    cpus: int = 1
    memory: int | None = None
    node_memory: int = 0
    # The most members in one job, and the most jobs of one user.
    per_job: int | None = None
    jobs: int | None = None
    longest: timedelta | None = None
    whole_nodes: bool = False
    # Whether a job that names no memory is given an amount for each CPU, and not all of the node's.
    has_memory_per_cpu: bool = True


def in_minutes(limit: timedelta) -> timedelta:
    """Round a time limit up, as the scheduler does for a job."""
    return ceil(limit / MINUTE) * MINUTE


def is_worth_packing(room: Room, at_once: int) -> bool:
    """Tell whether members in jobs of their own would waste nodes, or wait for each other."""
    is_wasteful = room.whole_nodes and min(room.per_node, at_once) > 1
    return is_wasteful or (room.jobs is not None and room.jobs < at_once)


def next_pack(
    kind: str, room: Room, limit: timedelta, *, wanted: int, members: int, packs: int, nodes: int
) -> Pack | None:
    """Size one more pack, or return None if the site has no room for it.

    `wanted` more members are to run at once, and each place has to run `members / wanted` of them
    in turn. The sweep has `packs` already, on `nodes` nodes. A pack has one node, so that it starts
    and ends by itself, unless the site allows too few jobs for that.
    """
    # One job is left for the follow-up job.
    jobs = None if room.jobs is None else max(room.jobs - 1, 1) - packs
    free = max(room.nodes, 1) - nodes
    if free < 1 or (jobs is not None and jobs < 1):
        return None
    # On a whole node, every place is free of charge for a member that comes later.
    most = ceil(wanted / room.per_node) * room.per_node if room.whole_nodes else wanted
    most = min(most, room.per_job or most)
    per_node = max(min(room.per_node, most, MOST_PER_NODE), 1)
    needed = min(ceil(wanted / per_node), free)
    count = ceil(needed / jobs) if jobs else 1
    if room.per_job:
        count = min(count, max(room.per_job // per_node, 1))
    per_node = min(per_node, ceil(most / count))
    rounds = ceil(members / min(wanted, needed * per_node))
    takes_all = room.memory is None and (room.whole_nodes or not room.has_memory_per_cpu)
    return Pack(
        kind=kind,
        nodes=count,
        per_node=per_node,
        cpus=room.cpus,
        memory=_memory(room, per_node),
        time_limit=_time(in_minutes(limit), rounds, room.longest or timedelta.max),
        splits_memory=takes_all and per_node > 1,
    )


def narrowed(room: Room, refused: Pack) -> Room:
    """Return the room to assume once the scheduler has refused a pack, for a reason unknown."""
    longest = max(refused.time_limit // 4 // MINUTE, 1) * MINUTE
    return replace(room, per_job=max(refused.size // 2, 1), longest=longest)


def has_time(
    limit: timedelta, left: timedelta, length: timedelta, carried_on_after: timedelta | None
) -> bool:
    """Tell whether a member may start with `left` of a pack's `length` to go.

    `carried_on_after` is the member's grace if a rule would give it another attempt at its limit.
    """
    needed = in_minutes(limit) if limit else length * UNLIMITED_SHARE
    if carried_on_after is not None:
        needed = min(needed, carried_on_after + min(needed * WORTHWHILE_SHARE, WORTHWHILE))
    return left >= needed


def _time(limit: timedelta, rounds: int, longest: timedelta) -> timedelta:
    """Return the time limit of a pack in which each place runs so many members in turn.

    The pack has no `minTime`, since backfill then grants no more than that, even on an idle node.
    """
    wanted = in_minutes(rounds * (limit + MEMBER_MARGIN) + PACK_MARGIN)
    wanted = min(wanted, max(LONGEST_PACK, limit + PACK_MARGIN), longest)
    return limit and max(wanted, limit)


def _memory(room: Room, per_node: int) -> int | None:
    """Add what the pack's own processes need to its members' memory, as far as a node has it."""
    if room.memory is None:
        return None
    own = 128 + 16 * per_node
    return max(min(room.memory * per_node + own, room.node_memory), room.memory * per_node)
