"""What a job's file said at submit, by which `resubmit` can tell that it has been edited."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace

from pydantic.alias_generators import to_camel

from dunscaith.frozen import frozen
from dunscaith.spec.reading.corrections import inline
from dunscaith.spec.reading.env_file import read_dotenv
from dunscaith.spec.reading.layers import Override, node_of
from dunscaith.spec.reading.tree import Node
from dunscaith.spec.template import SECRET_KEYS, without_secrets

# The path of a key that is compared whole: a variable, a key of an extension, or any other key.
Key = tuple[str, ...]
MANIFEST = "manifest"


@frozen
class Source:
    kind: str
    path: str
    # Where it was submitted, which is where its relative paths start.
    directory: str
    script: str | None = field(default=None, repr=False)
    # The paths that flags have set, at the submit or since.
    flags: Sequence[Key] = ()
    # Each key's value as YAML, with no secret in it.
    values: Mapping[Key, str] = field(default_factory=dict, repr=False)
    # The variables of each of its dotenv files, with no secret's value.
    dotenvs: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)
    secret_names: Sequence[str] = ()
    # When each file that holds its secrets was last written, since their values are not kept.
    secrets_written: Mapping[str, int] = field(default_factory=dict)
    # The keys whose edits only some members of a sweep have taken.
    uneven: Sequence[Key] = ()

    def with_flags(self, paths: Iterable[Key]) -> "Source":
        return replace(self, flags=[*dict.fromkeys([*self.flags, *paths])])

    def is_set_by_flag(self, key: Key) -> bool:
        return any(key[: len(path)] == path for path in self.flags)

    def is_patched_by_flag(self, key: Key) -> bool:
        """Tell whether a flag has changed a part of a key, as `-- ARGS` does of the command."""
        return any(path[: len(key)] == key != path for path in self.flags)

    def encode(self) -> bytes:
        return json.dumps(vars(self) | {"values": [*self.values.items()]}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Source":
        """Raise ValueError, LookupError or TypeError if the data is damaged."""
        keys = json.loads(data)
        keys |= {name: [*map(tuple, keys[name])] for name in ("flags", "uneven")}
        return cls(**keys | {"values": {tuple(key): text for key, text in keys["values"]}})


class SourceFile:
    """A file's keys and secrets as they are now, with those of its dotenv files.

    `before` is what has been known of it. A dotenv file that is gone keeps what it had then.
    """

    def __init__(self, before: Source, root: Node, script: str | None) -> None:
        self._before, self._dotenvs = before, dict[str, Mapping[str, str]]()
        self.nodes, self._public = _keys(root), _keys(without_secrets(root, (), is_secret=False))
        self._public.pop(self._launch_key("secrets"), None)
        _, variables = self._dotenv("env_file")
        for nodes in (self.nodes, self._public):
            nodes |= {
                ("env", k): node_of(v) for k, v in variables.items() if ("env", k) not in nodes
            }
        (path, secrets), own = self._dotenv("secrets_file"), self._own_secrets()
        if path:
            self._dotenvs[path] = dict.fromkeys(secrets, "")
        is_read = is_readable_again(path)
        self.secrets = {**(secrets if is_read else {}), **own}
        holders = [*([path] if is_read else []), *([before.path] if own else [])]
        self.source = replace(
            before,
            script=script,
            values={k: inline(node) for k, node in self._public.items() if node.value is not None},
            dotenvs=self._dotenvs,
            secret_names=[*{**secrets, **own}],
            secrets_written={each: os.stat(each).st_mtime_ns for each in holders},
            uneven=(),
        )

    def _launch_key(self, name: str) -> Key:
        is_manifest = self._before.kind == MANIFEST
        return (name,) if is_manifest else ("extensions", "launch", to_camel(name))

    def _own_secrets(self) -> dict[str, str]:
        """Return the secrets in the file itself, by the names that `--secret` knows them by."""
        secrets, bucket = (
            _entries(self.nodes.get(self._launch_key(name))) for name in ("secrets", "outputs_s3")
        )
        secrets |= {f"outputsS3.{to_camel(k)}": v for k, v in bucket.items() if k in SECRET_KEYS}
        return {name: node.written for name, node in secrets.items()}

    def _dotenv(self, name: str) -> tuple[str, Mapping[str, str]]:
        """Read the dotenv file that a key names, whose variables then stand for that key."""
        key = self._launch_key(name)
        path = self.nodes[key].written if key in self.nodes else ""
        if self._before.is_set_by_flag(key):
            return "", {}
        if is_readable_again(path):
            self._dotenvs[path] = read_dotenv(name.replace("_", " "), path)
        elif path in self._before.dotenvs:
            self._dotenvs[path] = self._before.dotenvs[path]
        else:
            return "", {}
        del self._public[key]
        return path, self._dotenvs[path]


def source_of(
    kind: str, path: str, root: Node, overrides: Sequence[Override], script: str | None = None
) -> Source | None:
    if not is_readable_again(path):
        return None
    directory, name = os.path.split(path)
    place = Source(kind, os.path.join(os.path.realpath(directory), name), os.getcwd())
    return SourceFile(place.with_flags(each.path for each in overrides), root, script).source


def is_readable_again(path: str) -> bool:
    is_stream = path == "-" or path.startswith(("/dev/fd/", "/dev/std", "/proc/"))
    return not is_stream and os.path.isfile(path)


def _entries(node: Node | None) -> dict[str, Node]:
    return {**node.value} if node and isinstance(node.value, dict) else {}


def _keys(root: Node) -> dict[Key, Node]:
    found: dict[Key, Node] = {}
    for key, node in _entries(root).items():
        if key == "env" and isinstance(node.value, dict):
            found |= {(key, name): each for name, each in node.value.items()}
        elif key == "extensions" and isinstance(node.value, list):
            for keys in map(_entries, node.value):
                space = keys["namespace"].written if "namespace" in keys else ""
                found |= {(key, space, k): each for k, each in keys.items() if k != "namespace"}
        else:
            found[key,] = node
    return found
