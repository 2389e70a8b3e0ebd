"""dunscaith import"""

import os
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points

import click

from dunscaith.adapter import DEFAULT_ADAPTER, namespaces
from dunscaith.cli import options
from dunscaith.cli.text import tell
from dunscaith.errors import BadInputError
from dunscaith.spec import script
from dunscaith.spec.draft import Draft, as_yaml
from dunscaith.spec.job import Script
from dunscaith.spec.load import read_job
from dunscaith.spec.namespace import Key
from dunscaith.spec.reading.document import read_bytes
from dunscaith.spec.reading.mistakes import Mistake, MistakesError, refusal
from dunscaith.spec.settings import Settings


@click.command("import")
@click.argument("path", metavar="SCRIPT", type=options.FILE)
def import_script(path: str) -> None:
    """Print a job file for an sbatch script.

    Only a launcher after lines that set up the environment is translated. For any other script,
    the job file runs the script itself. Nothing in SCRIPT is run, and - is stdin.

    \b
    Example: dunscaith import job.sbatch > job.yaml
    """
    data = read_bytes("script", path)
    name = Key("", "name", script.stored_name(path))
    try:
        text = script.script_text(data)
        keys = script.script_keys(text, namespaces())
    except MistakesError as error:
        raise refusal(f"script {path}", error.mistakes) from None
    read_job(data, path, namespaces(), Settings(), is_script=True)
    try:
        draft = _translate(text)
    except MistakesError as error:
        [reason] = error.mistakes
        note = Mistake(reason.line, f"{reason.text}, so the job file runs the script as it is")
        draft = Draft((*keys, _command(text, path, keys)), (note,))
    click.echo(as_yaml([name, *draft.keys]).encode(errors="surrogateescape"), nl=False)
    tell(*str(refusal(path, draft.notes)).split("\n"))


def _translate(text: str) -> Draft:
    """Return the adapter's translation, or raise MistakesError if there is no valid one."""
    reader = entry_points(group="dunscaith.script_readers")[DEFAULT_ADAPTER]
    translate: Callable[[str], Draft] = reader.load()
    draft = translate(text)
    try:
        read_job(
            as_yaml(draft.keys).encode(errors="surrogateescape"), "-", namespaces(), Settings()
        )
    except BadInputError:
        raise MistakesError(Mistake(None, "the launcher's flags do not fit the job")) from None
    return draft


def _command(text: str, path: str, keys: Sequence[Key]) -> Key:
    """Return the command that runs a script from its own file."""
    if not os.path.isfile(path) or path.startswith(("/dev/", "/proc/")):
        raise BadInputError("the job file has to run this script; save it, and import that file")
    with open(path, "rb") as file:
        if file.read() != text.encode(errors="surrogateescape"):
            raise BadInputError(f"bash cannot run {path} as Windows saves it; run dos2unix on it")
    moves = any(key.name == "workDir" for key in keys)
    place = os.path.abspath(path) if moves or path.startswith("-") else path
    return Key("", "command", [*Script(text, path).interpreter, place])
