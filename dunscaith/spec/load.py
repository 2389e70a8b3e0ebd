"""Turns a job file and the settings into a job, or into a refusal that names every mistake."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from pathlib import PurePath

from pydantic.alias_generators import to_camel

from dunscaith.node.shell import BOURNE_SHELLS
from dunscaith.spec import script
from dunscaith.spec.built_in import BUILT_IN, LAUNCH, RESILIENCE, SWEEP
from dunscaith.spec.duration import format_duration
from dunscaith.spec.extensions import Resilience
from dunscaith.spec.job import Job, JobFile, Script
from dunscaith.spec.launch import Launch, Role
from dunscaith.spec.launch_checks import complete_launch
from dunscaith.spec.launchers.parser import CommandError
from dunscaith.spec.launchers.plan import LaunchPlan
from dunscaith.spec.launchers.planner import plan_launch
from dunscaith.spec.members import read_sweep
from dunscaith.spec.model import Model
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.points import AfterEach
from dunscaith.spec.reading.document import Document, Elsewhere, read_bytes
from dunscaith.spec.reading.layers import ARGUMENTS, Override, node_of
from dunscaith.spec.reading.mistakes import KeyPath, MistakesError, pointer, refusal
from dunscaith.spec.reading.remedies import A_LIST, A_MAPPING, keys_at
from dunscaith.spec.reading.tree import Node
from dunscaith.spec.settings import Settings
from dunscaith.spec.source import source_of
from dunscaith.spec.spelling import suggest
from dunscaith.spec.sweep import SweepLimits
from dunscaith.spec.words import Cause

SUBJECT = "job file"

_MANIFEST_KEYS = ("kind", "run", "roles", "serve")
# What a job file has for the options that people know from sbatch.
_SBATCH_NAMES = {
    "time": "timeLimit, such as 12h",
    **dict.fromkeys(("gpus", "gres"), "gpusPerNode, with a number"),
    "mem": "memory, in the slurm extension",
    **dict.fromkeys(("cpus", "cpusPerTask"), "cpusPerNode, in the slurm extension"),
    "ntasksPerNode": "procsPerNode",
}
_FALLBACKS = {"command": ["true"], "nodes": 1}
_CAUSES = tuple(Cause)
_SHELL_CALL = re.compile(
    rf"([^\0]*/)?({'|'.join(BOURNE_SHELLS)})"
    r"\0(-[a-z]*o\0\w+\0|-[\w-]+\0)*?-[a-z]*c\0(?P<script>[^\0]*)(?P<name>\0)?"
)


def load_job(
    path: str,
    namespaces: Iterable[Namespace],
    settings: Settings,
    overrides: Sequence[Override] = (),
) -> Job:
    """Read a job file, or standard input for the path `-`. Raise BadInputError for any mistake."""
    return read_job(read_bytes(SUBJECT, path), path, namespaces, settings, overrides)


def is_job_file(document: Document) -> bool:
    return document.has("command") and not document.has("kind")


def is_manifest(document: Document) -> bool:
    return not document.has("command") and any(map(document.has, _MANIFEST_KEYS))


def read_job(
    data: bytes | Node,
    name: str,
    namespaces: Iterable[Namespace],
    settings: Settings,
    overrides: Sequence[Override] = (),
    is_script: bool = False,
) -> Job:
    """Make a job from the content of a job file or a batch script. Raise BadInputError.

    `namespaces` are the adapters' extensions. The content is JSON if `name` ends in .json.
    """
    namespaces = list(namespaces)
    if isinstance(data, Node):
        return _read_document(Document(SUBJECT, name, data), name, namespaces, settings, overrides)
    document, text = parse_file(data, name, namespaces, is_script)
    written = document.root
    job = _read_document(document, name, namespaces, settings, overrides)
    if text is not None:
        stored = Script(text, "" if name == "-" else os.path.abspath(name))
        has_own_rules = any(each.path[0] == "recovery" for each in overrides)
        implied = 0 if has_own_rules else len(job.file.recovery.rules)
        job = job.changed(partial(replace, script=stored, implied_rules=implied))
    return replace(job, source=source_of(document.kind, name, written, overrides, text))


def parse_file(
    data: bytes, name: str, namespaces: Iterable[Namespace], is_script: bool = False
) -> tuple[Document, str | None]:
    """Parse a job file or a script, and return its keys and a script's text."""
    if not (is_script or script.is_script(data, name)):
        return Document(SUBJECT, name, data), None
    try:
        text = script.script_text(data)
        return Document("script", name, script.as_document(text, name, namespaces)), text
    except MistakesError as error:
        raise refusal(f"script {name}", error.mistakes) from None


def _read_document(
    document: Document,
    name: str,
    namespaces: Iterable[Namespace],
    settings: Settings,
    overrides: Sequence[Override],
) -> Job:
    known = {namespace.name: namespace for namespace in (*BUILT_IN, *namespaces)}
    if is_manifest(document):
        raise document.refuse("this is a manifest; run it with `dunscaith launch`")
    if not isinstance(document.value(), dict):
        document.reject((), "write a mapping that has at least command and nodes")
        raise document.refusal
    document.lay(overrides)
    _check_arguments(document)
    read_single = job_reader(name, known.values(), settings)
    if places := _find_extensions(document.fork(document.root), known).get(SWEEP.name):
        earlier = next((each for each in overrides if isinstance(each, AfterEach)), None)
        defaults = SweepLimits().overlaid(settings.section(SWEEP))
        return read_sweep(document, places[0], defaults, read_single, earlier)
    return read_single(document)


def job_reader(
    name: str, namespaces: Iterable[Namespace], settings: Settings
) -> Callable[[Document], Job]:
    """Return the function that reads a document with no sweep, or that of a sweep's member."""
    known = {namespace.name: namespace for namespace in (*BUILT_IN, *namespaces)}
    return partial(_read_single_job, name=name, known=known, settings=settings)


def _read_single_job(
    document: Document, name: str, known: Mapping[str, Namespace], settings: Settings
) -> Job:
    file = _top_level(document, known.values())
    places = _find_extensions(document, known)
    options = {
        name: _overlay(document, namespace, places.get(name, []), settings, known.values())
        for name, namespace in known.items()
        if namespace is not SWEEP
    }
    launch = Launch().overlaid(options.pop(LAUNCH.name))
    resilience = Resilience().overlaid(options.pop(RESILIENCE.name))
    _check_causes(document)
    resilience = _fit_grace(document, file, resilience, places.get(RESILIENCE.name, []))
    _check_without_hooks(document, file, resilience, places.get(RESILIENCE.name, []))
    inside = next(iter(places.get(LAUNCH.name, [])), ("extensions", LAUNCH.name))
    env, launch = complete_launch(document, lambda key: (*inside, to_camel(key)), file.env, launch)
    roles = _plan_roles(document, (*inside, "roles"), file, launch)
    plan = roles[0][1] if roles else _plan(document, file, launch)
    if plan is None:
        raise document.refusal
    if launch.is_batch:
        resilience = script.fit_batch(document, places, launch, resilience)
    elif file.nodes * plan.tasks_per_node > 1 and not roles:
        script.refuse_own_steps(document, file)
    document.finish()
    stem = "job" if name == "-" else PurePath(name).stem.encode(errors="replace").decode()
    file = file.model_copy(update={"env": env})
    job = Job(file, launch, resilience, options, plan, file.name or stem, roles=roles)
    return job.read_from(name)


def _top_level(document: Document, namespaces: Iterable[Namespace]) -> JobFile:
    for key in ("workDir", "checkpoint"):
        document.refuse_bare_tilde(key, "write the directory's full path")
    _split_command(document)
    return document.check(
        JobFile, besides=["extensions"], elsewhere=_places(*namespaces), fallbacks=_FALLBACKS
    )


@cache  # for each member of a sweep
def _places(*namespaces: Namespace) -> dict[str, Elsewhere]:
    """Say where each key of a job file belongs."""
    places = {"rules": Elsewhere("move it under recovery", ("recovery", "rules"))}
    for each in namespaces:
        remedy = f'move it under extensions, to an item with "namespace: {each.name}"'
        keys = keys_at(each.options)
        places[each.name] = Elsewhere(remedy, ("extensions", each.name), keys)
        places |= {key: Elsewhere(remedy, ("extensions", each.name, key)) for key in keys}
    places |= {key: Elsewhere(f"write {ours}") for key, ours in _SBATCH_NAMES.items()}
    return places | {key: Elsewhere("move it to the top level", (key,)) for key in keys_at(JobFile)}


def _split_command(document: Document) -> None:
    """Offer the list for a command that is written as one line."""
    line = document.value("command")
    is_one_item = document.has_lines and isinstance(line, list) and len(line) == 1
    if is_one_item and re.match(r"[\w.-]+ +\S", str(document.value("command", 0))):
        document.reject(("command", 0), "put a comma after the program and after each argument")
    if isinstance(line, str) and line.strip() and "\\" not in line:
        with suppress(ValueError):
            needs_shell = re.search(r"[$`|&;<>()*?~{[#\n]|^\w+=", line)
            line = document.as_written("command")  # with a sweep's placeholders
            argv = ["bash", "-c", line] if needs_shell else shlex.split(line)
            document.correct(("command",), [Override(("command",), node_of(argv))])


def _find_extensions(
    document: Document, known: Mapping[str, Namespace]
) -> dict[str, list[KeyPath]]:
    """Return the paths of each extension's items, and reject any that is unknown or repeated."""
    extensions = document.value("extensions")
    if extensions is not None and not isinstance(extensions, list):
        document.reject(("extensions",), f"{A_LIST}, and give each item a namespace")
        if isinstance(extensions, dict) and extensions and extensions.keys() <= known.keys():
            for each in extensions:
                section = ("extensions", each)
                document.move(section, section, keys_at(known[each].options))
            document.correct(("extensions",), [])
    places: dict[str, list[KeyPath]] = {}
    for at, extension in enumerate(extensions if isinstance(extensions, list) else []):
        path = ("extensions", at)
        if not isinstance(extension, dict):
            document.reject(path, f"{A_MAPPING}, one of them namespace")
        elif not isinstance(name := extension.get("namespace"), str) or name not in known:
            document.reject((*path, "namespace"), suggest(name, known))
        else:
            if name in places:
                first = pointer(places[name][0])
                document.reject((*path, "namespace"), f"{first} has it too; make them one item")
            places.setdefault(name, []).append(path)
    return places


def _overlay(
    document: Document,
    namespace: Namespace,
    places: list[KeyPath],
    settings: Settings,
    others: Iterable[Namespace],
) -> Model:
    """Return an extension's section of the settings, overridden by the job file's keys."""
    section = settings.section(namespace)
    of_site = Elsewhere("it is a fact of the site; move it to the settings file")
    for path in places:
        elsewhere = _places(*others) | dict.fromkeys(keys_at(namespace.settings), of_site)
        own = document.check(namespace.options, path, besides=["namespace"], elsewhere=elsewhere)
        section = section.overlaid(own)
    return section


def _check_arguments(document: Document) -> None:
    """Refuse arguments after `submit FILE --` that a `sh -c` command would lose.

    A shell ignores what follows its script unless the script reads it, and takes the first for $0.
    """
    command = document.value("command")
    argv = list(map(str, command)) if isinstance(command, list) else []
    added = [at for at in range(len(argv)) if document.layer("command", at) == ARGUMENTS]
    own = argv[: added[0]] if added else []
    if not (shell := _SHELL_CALL.match("\0".join(own))):
        return
    script, name = shell["script"], shell["name"]
    if not (re.search(r"\$\{?[0-9]", script) or (name and re.search(r"\$\{?[@*]", script))):
        remedy = """for the shell to pass it on, write command as [bash, -c, '... "$@"', bash]"""
        document.reject(("command", added[0]), remedy)


def _check_causes(document: Document) -> None:
    """Refuse a cause that is in two rules, even if either rule has another mistake too."""
    rules = document.value("recovery", "rules")
    first: dict[str, int] = {}
    for position, rule in enumerate(rules if isinstance(rules, list) else []):
        causes = rule.get("on") if isinstance(rule, dict) else None
        for at, cause in enumerate(causes if isinstance(causes, list) else []):
            if cause in _CAUSES and first.setdefault(cause, position) != position:
                remedy = f"rule {first[cause]} covers it already; keep it in one rule"
                document.reject(("recovery", "rules", position, "on", at), remedy)


def _fit_grace(
    document: Document, file: JobFile, resilience: Resilience, places: list[KeyPath]
) -> Resilience:
    """Refuse a job's own grace that fills its time limit, and shorten a grace from the settings."""
    grace, limit = resilience.grace, file.time_limit
    if not (grace and limit):
        return resilience
    if not any(document.has(*path, "grace") for path in places):
        half = timedelta(seconds=max(limit.total_seconds() // 2, 1))
        return resilience.model_copy(update={"grace": min(grace, half) if half < limit else None})
    if grace >= limit and all(document.is_valid(*path, "grace") for path in places):
        remedy = (
            f"the stop signal comes {format_duration(grace)} before the limit; "
            "write a longer limit, or a shorter grace in the resilience extension"
        )
        document.reject(("timeLimit",), remedy)
    return resilience


def _check_without_hooks(
    document: Document, file: JobFile, resilience: Resilience, places: list[KeyPath]
) -> None:
    """Refuse the keys that need to know of a save, unless the hooks or `checkpoint` show one."""
    has_directory = (file.checkpoint or "").startswith("/") or not document.is_valid("checkpoint")
    keys = () if resilience.hooks or has_directory else ("attemptsWithoutProgress", "resumeArgs")
    for path in ((*place, key) for place in places for key in keys):
        if document.has(*path) and document.is_valid(*path):
            document.reject(path, "set checkpoint to the directory in which the command saves")


def _plan(document: Document, file: JobFile, launch: Launch) -> LaunchPlan | None:
    """Plan the command's launch. Return None if a mistake in the document prevents that."""
    if not document.is_valid("nodes"):
        return None
    try:
        return plan_launch(
            file.command,
            nodes=file.nodes,
            gpus_per_node=file.gpus_per_node,
            procs_per_node=file.procs_per_node,
            launcher=launch.launcher,
        )
    except CommandError as error:
        for at, remedy in error.remedies.items():
            document.reject(("command", at), remedy)
        return None


def _plan_roles(
    document: Document, place: KeyPath, file: JobFile, launch: Launch
) -> tuple[tuple[Role, LaunchPlan], ...]:
    """Fill in what each role inherits from the job, and plan the launch of its command."""
    if not launch.roles:
        return ()
    total = sum(role.replicas for role in launch.roles)
    if file.nodes != total and document.is_valid("nodes"):
        document.reject(("nodes",), f"write {total}, the sum of the roles' replicas")
    if file.procs_per_node:
        document.reject(("procsPerNode",), "remove it, since each replica of a role is one task")
    planned = []
    for at, given in enumerate(launch.roles):
        inherited = {
            "command": given.command or file.command,
            "image": given.image or launch.image,
            "gpus_per_node": file.gpus_per_node,
        }
        if given.gpus_per_node is not None:
            del inherited["gpus_per_node"]
        role = given.model_copy(update=inherited)
        try:
            plan = plan_launch(
                role.command,
                nodes=role.replicas,
                gpus_per_node=role.gpus_per_node or 0,
                launcher=launch.launcher,
            )
            planned.append((role, plan))
        except CommandError as error:
            command = (*place, at, "command") if given.command else ("command",)
            for position, remedy in error.remedies.items():
                document.reject((*command, position), f"for role {role.name}, {remedy}")
    return tuple(planned)
