"""Reads a batch script as the job file that runs it, with `launcher: batch`."""

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from dunscaith.node.shell import SHELL
from dunscaith.spec.built_in import LAUNCH, RESILIENCE
from dunscaith.spec.extensions import Resilience
from dunscaith.spec.job import JobFile, Script
from dunscaith.spec.launch import Launch
from dunscaith.spec.namespace import Key, Namespace
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.layers import node_of
from dunscaith.spec.reading.mistakes import KeyPath, Mistake, MistakesError
from dunscaith.spec.reading.tree import MOST_BYTES, Node

_JOB_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_DIRECTIVE = re.compile(rb"^#SBATCH\s", re.MULTILINE)
_COMMAND_KEY = re.compile(rb"^(command|kind) *:", re.MULTILINE)
# An srun outside any indented block, which does not name its nodes.
_OWN_STEP = re.compile(r"^srun (?!.*(-w|--nodelist)\b)", re.MULTILINE)
_NOT_FOR_BATCH = {
    (LAUNCH.name, "roles"): "start each role's steps in the script",
    (LAUNCH.name, "image"): "enter the image in the script's steps",
    (RESILIENCE.name, "spareNodes"): "a script uses all of its job's nodes",
    (RESILIENCE.name, "preload"): "`dunscaith import` may give a job file that can have it",
}


def is_script(data: bytes, name: str) -> bool:
    """Tell a script from a job file, even one that lacks its first line."""
    if name.endswith(_JOB_FILE_SUFFIXES):
        return False
    has_shebang = data.removeprefix(codecs.BOM_UTF8).startswith(b"#!")
    return has_shebang or bool(_DIRECTIVE.search(data) and not _COMMAND_KEY.search(data))


def script_text(data: bytes) -> str:
    """Return a script as it is to run. Raise MistakesError if sbatch would not take it.

    Bytes that are not UTF-8 are kept. A script from Windows loses its mark and its line ends.
    """
    if len(data) > MOST_BYTES:
        problem = "larger than the limit of 1 MiB; move the data to a file of its own"
        raise MistakesError(Mistake(None, problem))
    text = data.decode("utf-8-sig", errors="surrogateescape").replace("\r\n", "\n")
    if not re.match(r"#![ \t]*\S", text):
        raise MistakesError(Mistake(1, "start the script with a line such as #!/bin/bash"))
    if "\r" in text.partition("\n")[0]:
        problem = "it ends in a carriage return; save the script with Unix line ends"
        raise MistakesError(Mistake(1, problem))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise MistakesError(Mistake(line, "a script cannot have a NUL byte; remove it"))
    return text


def stored_name(path: str) -> str:
    """Return what stands for the script in its job's command, and is the job's default name."""
    return "sbatch" if path in ("", "-") else PurePath(path).name.encode(errors="replace").decode()


def submits_itself(script: Script) -> bool:
    itself = rf"\$\{{?(0|BASH_SOURCE)\b|(?<![\w.-]){re.escape(stored_name(script.path))}(?![\w.-])"
    code = re.sub(r"(^|\s)#.*|\b(echo|printf) [^;&|\n]*", "", script.text.replace("\\\n", ""))
    return any(re.search(itself, each) for each in re.findall(r"(?<![\w.-])sbatch (.*)", code))


def script_keys(text: str, namespaces: Iterable[Namespace]) -> Sequence[Key]:
    """Return the job file's keys for a script's directives, as an adapter reads them."""
    for namespace in namespaces:
        if namespace.read_script:
            return namespace.read_script(text)
    raise MistakesError(Mistake(None, "no adapter that is installed reads scripts"))


def as_document(text: str, path: str, namespaces: Iterable[Namespace]) -> Node:
    """Return the tree of a script's job file, in which each key has the line that it came from."""
    name = stored_name(path)
    sections: dict[str, dict[str, Node]] = {"": {"name": node_of(name), "command": node_of([name])}}
    for key in script_keys(text, namespaces):
        section = sections.setdefault(key.namespace, {"namespace": node_of(key.namespace)})
        section[key.name] = _at_line(node_of(key.value), key.line)
    top = sections.pop("")
    extensions = [Node(section, 0, levels=1) for section in sections.values()]
    return Node(top | {"extensions": Node(extensions, 0, levels=1)}, 0, levels=1)


def _at_line(node: Node, line: int) -> Node:
    value = node.value
    if isinstance(value, list):
        value = [_at_line(each, line) for each in value]
    elif isinstance(value, dict):
        value = {key: _at_line(each, line) for key, each in value.items()}
    return node._replace(value=value, line=line)


def fit_batch(
    document: Document, places: Mapping[str, list[KeyPath]], launch: Launch, resilience: Resilience
) -> Resilience:
    """Reject the keys that `launcher: batch` cannot have, and drop those from the settings."""
    for (namespace, key), reason in _NOT_FOR_BATCH.items():
        paths = [(*place, key) for place in places.get(namespace, [])]
        given = [path for path in paths if document.value(*path)]
        if not given and namespace == LAUNCH.name and getattr(launch, key):
            given = [("extensions", namespace, key)]
        for path in given:
            document.reject(path, f"a batch job cannot have {key}; {reason}")
    return resilience.model_copy(update={"spare_nodes": 0, "preload": ()})


def refuse_own_steps(document: Document, file: JobFile) -> None:
    """Reject a command for several tasks that plainly calls srun, which each of them would."""
    program, *arguments = file.command
    texts = arguments[:2] if SHELL.fullmatch(program) else [program]
    for name in texts[:]:
        with suppress(OSError, ValueError):
            if (path := Path(file.work_dir or ".", name)).is_file():
                with path.open(errors="replace") as script:
                    texts.append(script.read(MOST_BYTES))
    if any(map(_OWN_STEP.search, texts)):
        remedy = "to run it once, submit the script itself, or set launcher: batch under launch"
        document.reject(("command",), f"every task would run its srun; {remedy}")
