"""dunscaith check"""

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.text import show, show_json, tell
from dunscaith.errors import BadInputError


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.FILE)
@options.json_option
@options.root_option
def check(files: tuple[str, ...], as_json: bool) -> int:
    """Validate job files, with no cluster.

    \b
    Example: dunscaith check jobs/*.yaml
    """
    api.settings()  # their mistakes are no file's
    verdicts = []
    for file in files:
        mistakes = []
        try:
            api.load(file)
        except BadInputError as error:
            mistakes = str(error).split("\n")
        verdicts.append({"file": file, "ok": not mistakes, "mistakes": mistakes})
        tell(*mistakes)
        if not (mistakes or as_json):
            show(f"{file}: ok")
    if as_json:
        show_json(verdicts)
    return 0 if all(verdict["ok"] for verdict in verdicts) else BadInputError.exit_code
