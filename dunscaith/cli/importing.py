"""dunscaith import"""

from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from pathlib import PurePath

import click

from dunscaith.adapter import DEFAULT_ADAPTER, namespaces
from dunscaith.cli import options
from dunscaith.cli.text import safe, tell
from dunscaith.errors import BadInputError
from dunscaith.spec.draft import Draft, Key, Note, as_yaml
from dunscaith.spec.load import read_job
from dunscaith.spec.reading.document import decode, read_bytes
from dunscaith.spec.reading.mistakes import Mistake, MistakesError, refusal
from dunscaith.spec.settings import Settings
from dunscaith.spec.shell.literals import literal_warnings

# All of `setup` becomes one argument, and Linux takes no longer argument than this.
MOST_BYTES = 128 * 1024
WARNING = "EDIT BEFORE YOU SUBMIT"
RULES = """\
# If the command resumes from its own checkpoint, take the # off these to keep it running:
# recovery:
#   rules:
#     - {on: [preempted, node-lost, time-limit], action: resubmit, budget: 10}
"""


@click.command("import")
@click.argument("script", type=options.FILE)
def import_script(script: str) -> None:
    """Print the job file for an sbatch script.

    Nothing in SCRIPT is run, and - is stdin. What cannot be carried over is named on stderr.

    \b
    Example: dunscaith import job.sbatch > job.yaml
    """
    draft = _read(script)
    stem = PurePath(script).stem.encode(errors="replace").decode()
    text = as_yaml([*draft.keys] if script == "-" else [Key("", "name", stem), *draft.keys])
    notes = [*sorted(draft.notes, key=lambda note: note.line or 0), *_check(text)]
    if not any(key.name == "recovery" for key in draft.keys):
        text += RULES
        notes.append(Note(None, "the job has no rules yet; the job file ends with one to try"))
    edits = [f"#   {safe(_format_note(note, ''))}\n" for note in notes if note.needs_edit]
    heading = [
        f"# {WARNING}: these lines of the script could not be carried over safely.\n",
        *edits,
        "\n",
    ]
    click.echo("".join([*heading, text] if edits else [text]).encode(), nl=False)
    tell(*(f"{script}: {_format_note(note, 'EDIT: ')}" for note in notes))
    if edits:
        tell(f"{script}: {WARNING}: the job file begins with what is left to do")


def _read(script: str) -> Draft:
    data = read_bytes("script", script)
    reader = entry_points(group="dunscaith.script_readers")[DEFAULT_ADAPTER]
    read_script: Callable[[str], Draft] = reader.load()
    try:
        if len(data) > MOST_BYTES:
            problem = "larger than the limit of 128 KiB; move its data to a file of its own"
            raise MistakesError(Mistake(None, problem))
        return read_script(decode(data))
    except MistakesError as error:
        raise refusal(script, error.mistakes) from None


def _check(text: str) -> Iterator[Note]:
    """Yield what `dunscaith check` would say of the job file, with no settings."""
    try:
        job = read_job(text.encode(), "-", namespaces(), Settings())
    except BadInputError as error:
        for line in str(error).split("\n"):
            mistake = line.removeprefix("job file -: ")
            mistake = mistake.partition(": ")[2] if mistake.startswith("line ") else mistake
            yield Note(None, f"`dunscaith check` refuses the job file: {mistake}", needs_edit=True)
    else:
        yield from (Note(None, each) for each in dict.fromkeys(literal_warnings(job, ())))


def _format_note(note: Note, mark: str) -> str:
    where = f"line {note.line}: " if note.line else ""
    return where + (mark if note.needs_edit else "") + note.text
