"""Expands a sweep into a job for each member, and checks that the members fit together."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain

from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith.spec.job import Job, MemberSpec, SweepSpec
from dunscaith.spec.points import AfterEach, Point, join
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.layers import VARIABLES, Override, lay
from dunscaith.spec.reading.mistakes import KeyPath, excerpt
from dunscaith.spec.reading.scalars import resolve
from dunscaith.spec.reading.tree import Node
from dunscaith.spec.shell.quoting import NotTextError, fill_code
from dunscaith.spec.spelling import closest
from dunscaith.spec.sweep import (
    MOST_AXES,
    MOST_MEMBERS,
    PLACEHOLDER,
    Params,
    SweepLimits,
    SweepOptions,
)
from dunscaith.spec.sweep_size import SizeLimit
from dunscaith.spec.template import Template

_SHELL_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)[^\w}]")
_HANDED_TO_SHELL = re.compile(r"""(?<![\w-])(\w+)=["']?\$\{\1\}""")
# How many placeholders that name no axis are searched for a misspelling of an unused axis.
_MOST_COMPARED = 50
_SCRIPTS = ("setup", "prepareJob", "prepareNode", "cleanUpNode")
_COMMANDS = ("command", "healthCheck")


def read_sweep(
    document: Document,
    place: KeyPath,
    defaults: SweepLimits,
    read: Callable[[Document], Job],
    earlier: AfterEach | None = None,
) -> Job:
    """Return the job that stands for a document's sweep. Raise BadInputError for any mistake.

    `place` is the path of the `sweep` extension, and `read` makes a job of one member's document.
    """
    for key in ("grid", "points"):
        document.keep_all_text((*place, key))
    options = document.check(SweepOptions, place, besides=["namespace"])
    template = document.without(place, keep="namespace")
    if document.is_valid(*place) and (options.grid or options.points or not earlier):
        _check_values(document, place, options)
    if document.is_valid(*place):
        _check_use(document, place, options, template, earlier.members if earlier else ())
    document.finish()
    try:
        points = join(earlier, options.members()) if earlier else None
    except BadInputError as error:
        raise document.refuse(str(error)) from None
    if points is None:
        values = ({name: value} for name in options.grid for value in options.grid[name])
        size_limit = SizeLimit(template, options.size, chain(options.points, values))
    else:
        size_limit = SizeLimit(template, len(points), (each.params for each in points))
    members = read_members(template, points or map(Point, options.members()), read, size_limit)
    written = template.value("name")
    name = PLACEHOLDER.sub(r"\1", written) if isinstance(written, str) and written else None
    secrets = {each.job.launch.secrets_file or "" for each in members}
    kept = Template.of(template, members[0].params, secrets)
    limits, after_each = defaults.overlaid(options), earlier.sweep if earlier else None
    try:
        return gather(name or members[0].job.name, members, limits, after_each, kept)
    except BadInputError as error:
        raise document.refuse(str(error)) from None


def read_members(
    template: Document,
    points: Iterable[Point],
    read: Callable[[Document], Job],
    size_limit: SizeLimit,
    first_index: int = 0,
) -> list[MemberSpec]:
    """Fill each point into the template, and read the member's job. Raise BadInputError."""
    members = []
    for index, (params, counterpart) in enumerate(points, first_index):
        # A mistake in the first member is most likely in all, so its message names no member.
        filled = _fill_member(template, params, label(index, params) if index else "")
        members.append(MemberSpec(params, read(filled), counterpart))
        size_limit.add(filled, members[-1])
    return members


def gather(
    name: str,
    members: Sequence[MemberSpec],
    limits: SweepLimits,
    after_each: str | None = None,
    template: Template | None = None,
) -> Job:
    """Combine members into the job that stands for their sweep. Raise BadInputError on a clash."""
    if not 0 < len(members) <= MOST_MEMBERS:
        raise BadInputError(f"a sweep has from 1 to {MOST_MEMBERS:,} members")
    first, checkpoint_owners = members[0].job, dict[str, int]()
    for index, (params, job, _) in enumerate(members):
        place = job.file.checkpoint and os.path.normpath(job.file.checkpoint)
        if place and (other := checkpoint_owners.setdefault(place, index)) != index:
            raise BadInputError(
                f"members {other} and {index} would share the checkpoint {excerpt(place)}; "
                + tell_apart(params, members[other].params)
            )
        check_alike(first, index, members[index])
    if len({each.job.name for each in members}) < len(members) or first.name == name:
        members = [
            each._replace(job=replace(each.job, name=f"{each.job.name}-{index}"))
            for index, each in enumerate(members)
        ]
    sweep = SweepSpec(
        tuple(members), limits.max_running, limits.max_failed, limits.pack, after_each, template
    )
    return replace(first, name=name, sweep=sweep)


def check_alike(first: Job, index: int, member: MemberSpec) -> None:
    """Raise BadInputError unless a job can be a member of the same sweep as the first."""
    params, job, _ = member
    if job.launch.debug:
        raise BadInputError("debug would keep the nodes of every member that fails; remove it")
    if _secrets(job) != _secrets(first):
        raise BadInputError(f"{label(index, params)} has secrets of its own; give all the same")
    if _snapshot(job) != _snapshot(first):
        raise BadInputError("all members run from one snapshot; give them the same workDir")


def tell_apart(one: Params, other: Params) -> str:
    """Give the remedy for a path that two members share."""
    differing = (name for name in one if one[name] != other.get(name))
    return f"put ${{{next(differing, 'NAME')}}} in it"


def label(index: int, params: Params) -> str:
    """Name a member and its values, for a message."""
    values = ", ".join(f"{name}={excerpt(value)}" for name, value in params.items())
    return f"member {index} ({values})"


def _fill_member(template: Document, params: Params, about: str = "") -> Document:
    """Put one member's values in place of the placeholders. Raises BadInputError."""
    return _Filler(template.fork(template.root, about), params, lambda node: True).fill()


def fill_changes(
    stored: Node, subject: str, overrides: Sequence[Override], params: Params
) -> Override:
    """Apply overrides to a member's job, and fill in their placeholders. Raise BadInputError."""
    for each in overrides:
        stored = lay(stored, each)
    filler = _Filler(Document("job file", subject, stored), params, lambda node: bool(node.layer))
    return Override((), filler.fill().root)


@frozen
class _Filler:
    """Replaces the placeholders in a document with one member's values."""

    document: Document
    params: Params
    # Whether a string's placeholders are still to be filled in.
    is_fillable: Callable[[Node], bool]

    def fill(self) -> Document:
        root = self._node(self.document.root, ())
        self.document.finish()
        return self.document.fork(root)

    def _node(self, node: Node, path: KeyPath) -> Node:
        is_variable = len(path) > 1 and path[-2] in VARIABLES
        if path and path[-1] in (*_SCRIPTS, *_COMMANDS) and not is_variable:
            return self._code(node, path)
        if isinstance(node.value, list):
            items = enumerate(node.value)
            return node._replace(value=[self._node(item, (*path, at)) for at, item in items])
        if isinstance(node.value, dict):
            entries = node.value.items()
            return node._replace(value={k: self._node(item, (*path, k)) for k, item in entries})
        if not isinstance(node.value, str) or "${" not in node.value or not self.is_fillable(node):
            return node
        text = PLACEHOLDER.sub(lambda match: self.params.get(match[1], match[0]), node.value)
        # A string that is only a placeholder becomes a number, where its key takes no text.
        may_be_number = not is_variable and PLACEHOLDER.fullmatch(node.value)
        if may_be_number and isinstance(typed := resolve(text), int | float):
            return Node(typed, node.line, text, layer=node.layer or node.value)
        return node._replace(value=text, written=text)

    def _code(self, node: Node, path: KeyPath) -> Node:
        """Fill in a script or a command as a whole, since a quotation can span its items."""
        is_list = isinstance(node.value, list)
        items = node.value if isinstance(node.value, list) else [node]
        texts, is_fillable = [each.written for each in items], [*map(self.is_fillable, items)]
        try:
            texts = fill_code(texts, self.params, path[-1] in _SCRIPTS, is_fillable)
        except NotTextError as error:
            self.document.reject((*path, error.at) if is_list else path, str(error))
        filled = [
            each._replace(value=text, written=text) if isinstance(each.value, str) else each
            for each, text in zip(items, texts, strict=True)
        ]
        return node._replace(value=filled) if is_list else filled[0]


def _texts_with_dollar(node: Node) -> Iterable[str]:
    """Yield every string in a tree that has a dollar sign."""
    if isinstance(node.value, list | dict):
        items = node.value.values() if isinstance(node.value, dict) else node.value
        return (text for item in items for text in _texts_with_dollar(item))
    return [node.value] if isinstance(node.value, str) and "$" in node.value else []


def _check_values(document: Document, place: KeyPath, options: SweepOptions) -> None:
    for name, values in options.grid.items():
        _check_repeats(document, (*place, "grid", name), values)
        if (
            options.points
            and name in options.points[0]
            and not document.layer(*place, "grid", name)
        ):
            document.reject((*place, "grid", name), "the points have it too; keep only one")
    for at, point in enumerate(options.points):
        if not point or point.keys() != options.points[0].keys():
            document.reject((*place, "points", at), "give every point a value for the same names")
    _check_repeats(document, (*place, "points"), [frozenset(p.items()) for p in options.points])
    if not (options.grid or options.points):
        document.reject((*place, "grid"), "give it a grid or points, or pass --sweep")
    elif len({*options.grid, *(options.points[0] if options.points else ())}) > MOST_AXES:
        remedy = f"it has more than the limit of {MOST_AXES:,} axes; move the values to files"
        document.reject((*place, "grid" if options.grid else "points"), remedy)
    elif document.is_valid(*place) and options.size > MOST_MEMBERS:
        remedy = f"it makes more than the limit of {MOST_MEMBERS:,} members; split the sweep"
        document.reject((*place, "grid" if options.grid else "points"), remedy)


def _check_repeats(document: Document, place: KeyPath, values: Sequence[object]) -> None:
    first: dict[object, int] = {}
    for at, value in enumerate(values):
        if first.setdefault(value, at) != at:
            document.reject((*place, at), f"item {first[value]} is the same; keep only one")


def _check_use(
    document: Document,
    place: KeyPath,
    options: SweepOptions,
    template: Document,
    earlier: Sequence[Params],
) -> None:
    """Refuse an axis that is written as a shell variable, or that is the file's own and unused."""
    texts = list(_texts_with_dollar(template.root))
    used = {name for text in texts for name in PLACEHOLDER.findall(text)}
    # A shell would give every member the same value for these, unless it is told the member's.
    unfilled = {one or other for text in texts for one, other in _SHELL_VARIABLE.findall(text)}
    command = template.value("command")
    argv = map(str, command) if isinstance(command, list) else ()
    arguments = {each for each in argv if " " not in each}
    scripts = (text for text in texts if text not in arguments)
    unfilled -= {name for text in scripts for name in _HANDED_TO_SHELL.findall(text)}
    axes = {name: ("points", 0, name) for point in options.points[:1] for name in point}
    paths = axes | {name: ("grid", name) for name in options.grid}
    inherited = Counter(name for params in earlier for name in params)
    unknown = sorted(used - paths.keys() - inherited.keys())[:_MOST_COMPARED]
    for name in (*paths, *sorted(inherited.keys() - paths.keys())):
        placeholder, path = f"${{{name}}}", paths.get(name, ())
        if name in unfilled and not template.has("env", name):
            remedy = f"write {placeholder} there, or put `{name}: {placeholder}` under env"
            problem = f"a shell reads ${name}, which the sweep does not fill in"
            if not path:
                raise document.refuse(f"{problem}; {remedy}")
            document.reject((*place, *path), f"{problem}; {remedy}")
        elif name in inherited:
            if name in used and inherited[name] < len(earlier):
                raise document.refuse(f"not all of the earlier sweep's members have {placeholder}")
        elif name not in used:
            remedy = f"write {placeholder} where its value belongs"
            if meant := closest(name, unknown):
                remedy = f'did you mean "{meant}"?'
            document.reject((*place, *path), f"nothing uses this axis; {remedy}")


def _secrets(job: Job) -> object:
    bucket = job.launch.outputs_s3
    return job.launch.secrets, bucket and (bucket.access_key, bucket.secret_key)


def _snapshot(job: Job) -> str | None:
    return (job.file.work_dir or ".") if job.launch.snapshot else None
