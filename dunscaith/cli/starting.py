"""dunscaith init, schema and completion"""

from pathlib import Path

import click
from click.shell_completion import get_completion_class

from dunscaith.adapter import namespaces
from dunscaith.cli.text import show_json, tell
from dunscaith.errors import BadInputError
from dunscaith.manifest.model import Kind
from dunscaith.spec.schema import job_schema

TEMPLATES = Path(__file__).with_name("templates")


@click.command()
@click.argument("file", required=False, type=click.Path(allow_dash=True))
@click.option("-k", "--kind", type=click.Choice([*map(str, Kind)]), help="Write a manifest.")
def init(file: str | None, kind: str | None) -> None:
    """Write a commented job file or manifest.

    FILE is job.yaml or KIND.yaml by default, and - is stdout.

    \b
    Example: dunscaith init
    """
    file = file or f"{kind or 'job'}.yaml"
    if file.endswith(".json"):
        raise BadInputError("JSON has no comments; give a name that ends in .yaml")
    try:
        with click.open_file(file, "wb" if file == "-" else "xb") as target:
            target.write((TEMPLATES / f"{kind or 'job-file'}.yaml").read_bytes())
    except FileExistsError:
        raise BadInputError(f"{file} exists; give another name") from None
    if file != "-" and kind:
        tell(f"wrote {file}: dunscaith launch {file} --wait")
    elif file != "-":
        tell(f"wrote {file}, which runs as it is: dunscaith submit {file} --follow")


@click.command()
def schema() -> None:
    """Print the job file's JSON Schema, for editors.

    \b
    Example: dunscaith schema > job.schema.json
    """
    show_json(job_schema(namespaces()))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and jobs.

    \b
    Example: eval "$(dunscaith completion bash)"
    """
    if kind := get_completion_class(shell):
        click.echo(kind(ctx.find_root().command, {}, "dunscaith", "_DUNSCAITH_COMPLETE").source())
