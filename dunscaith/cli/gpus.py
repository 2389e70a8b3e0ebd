"""dunscaith gpus"""

import os

import click

from dunscaith import api
from dunscaith.adapter import DEFAULT_ADAPTER, find_adapter
from dunscaith.cli import options
from dunscaith.cli.text import clip, show, show_json, table, tell

COLUMNS = {"type": "Type", "mostPerNode": "Per node", "total": "Total", "free": "Free"}


@click.command()
@options.json_option
def gpus(as_json: bool) -> None:
    """List the cluster's types of GPU, as a manifest names them.

    \b
    Example: dunscaith gpus
    """
    adapter, settings = find_adapter(DEFAULT_ADAPTER), api.settings()
    connection = adapter.locate(os.environ, settings.section(adapter.namespace), "commands")
    found = adapter.connect(connection, None, os.geteuid()).gpus()
    rows = [(each.type, each.most_per_node, each.total, each.free) for each in found]
    if as_json:
        pairs = zip(rows, found, strict=True)
        show_json([dict(zip(COLUMNS, r, strict=True), partitions=f.partitions) for r, f in pairs])
    elif found:
        places = [clip(",".join(each.partitions), 36) for each in found]
        lines = [(*map(str, row), place) for row, place in zip(rows, places, strict=True)]
        show(*table([(*COLUMNS.values(), "Partitions"), *lines]))
    else:
        tell("this cluster schedules no GPUs")
