"""Reads the requests for GPUs in the options of sbatch and srun."""

import re

GPU = re.compile(r"(?:gres[/:])?gpu(?::(?![0-9]+\Z)([^:=]+))?(?:[:=]([0-9]{1,9}))?")


def gpus_in(name: str, value: str) -> list[tuple[str | None, int]]:
    """Return the type and the count of each request for GPUs in an option."""
    if name == "gres" and value.lower() == "none":
        return [(None, 0)]
    items = value.split(",") if name in ("gres", "tres-per-task") else []
    if name.startswith("gpus"):
        items = [f"gpu:{item}" for item in value.split(",")]
    return [(each[1], int(each[2] or 1)) for each in map(GPU.fullmatch, items) if each]
