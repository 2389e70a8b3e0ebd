"""dunscaith check"""

import os

import click

from dunscaith import api
from dunscaith.adapter import namespaces
from dunscaith.cli import options
from dunscaith.cli.text import show, show_json, tell
from dunscaith.errors import BadInputError
from dunscaith.manifest.load import read_manifest
from dunscaith.spec.load import SUBJECT, is_manifest, read_job
from dunscaith.spec.reading.document import Document, read_bytes
from dunscaith.spec.script import is_script
from dunscaith.spec.shell.literals import literal_warnings


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.FILE)
@options.json_option
@options.root_option
def check(files: tuple[str, ...], as_json: bool) -> int:
    """Validate scripts, job files and manifests, with no cluster.

    \b
    Example: dunscaith check jobs/*.yaml
    """
    settings = api.settings()  # read first, so that a mistake in them is blamed on no file
    verdicts = []
    for file in files:
        mistakes, warnings = [], []
        try:
            data = read_bytes(SUBJECT, file)
            if not is_script(data, file) and is_manifest(Document(SUBJECT, file, data)):
                job = read_manifest(data, file, namespaces(), settings).job
            else:
                job = read_job(data, file, namespaces(), settings)
            warnings = list(dict.fromkeys(literal_warnings(job, os.environ)))
        except BadInputError as error:
            mistakes = str(error).split("\n")
        verdicts.append(
            {"file": file, "ok": not mistakes, "mistakes": mistakes, "warnings": warnings}
        )
        tell(*mistakes, *(f"{file}: warning: {each}" for each in warnings))
        if not (mistakes or as_json):
            show(f"{file}: ok")
    if as_json:
        show_json(verdicts)
    return 0 if all(verdict["ok"] for verdict in verdicts) else BadInputError.exit_code
