"""Renders a report in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from dunscaith.cli.text import safe
from dunscaith.query.report import Report, Times
from dunscaith.spec.words import State

Sample = tuple[Mapping[str, str], float]

_TIMES = {
    "wall_seconds": "Time from submission to the end, or to now.",
    "running_seconds": "Time in attempts: an upper bound on useful time.",
    "gpu_hours": "GPUs allocated, spares included, by running time.",
    "idle_gpu_hours": "GPU-hours in which a GPU that could be read did no work.",
    "failures": "Attempts that ended in a failure.",
    "seconds_between_failures": "Running time for each failure.",
}


def metrics(report: Report, unreadable: int) -> str:
    """Render every metric as a gauge, since pruning lowers the values.

    Only an unfinished or escalated job has series of its own.
    """
    live = [job for job in report.jobs if not job.state.finished or job.state is State.ESCALATED]
    states = Counter(job.state for job in report.jobs)
    lines = [
        *_gauge("jobs", "Jobs by state.", (({"state": s}, states[s]) for s in State)),
        *_gauge("unreadable", "Records and roots that could not be read.", [({}, unreadable)]),
        *_times("", [({}, report.total)]),
        *_times("job_", [({"id": j.id, "name": j.name, "state": j.state}, j) for j in live]),
        *_gauge(
            "node_failures",
            "Attempts in which a node was broken, or was the first to fail.",
            (
                ({"node": node.node, "kind": kind}, getattr(node, kind))
                for node in report.nodes
                for kind in ("broken", "failed_first")
            ),
        ),
    ]
    return "".join(f"{line}\n" for line in lines)


def _times(prefix: str, subjects: list[tuple[dict[str, str], Times]]) -> Iterator[str]:
    for name, meaning in _TIMES.items():
        values = ((labels, getattr(times, name)) for labels, times in subjects)
        yield from _gauge(prefix + name, meaning, (each for each in values if each[1] is not None))
    lost = (
        (labels | {"cause": cause}, seconds)
        for labels, times in subjects
        for cause, seconds in times.lost_seconds.items()
    )
    yield from _gauge(f"{prefix}lost_seconds", "Time not running, by what began the wait.", lost)
    split = (
        (labels | {"use": use}, seconds)
        for labels, times in subjects
        for use, seconds in times.split_seconds
    )
    yield from _gauge(f"{prefix}split_seconds", "Wall time, by what it was used for.", split)


def _gauge(name: str, meaning: str, samples: Iterable[Sample]) -> Iterator[str]:
    yield f"# HELP dunscaith_{name} {meaning}"
    yield f"# TYPE dunscaith_{name} gauge"
    for labels, value in samples:
        pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items())
        yield f"dunscaith_{name}{pairs and f'{{{pairs}}}'} {value}"


def _escaped(text: str) -> str:
    return safe(text).replace("\\", "\\\\").replace('"', '\\"')
