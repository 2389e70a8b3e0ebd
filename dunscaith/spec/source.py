"""What a job's file said at submit, by which `resubmit` can tell that it has been edited."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace

from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith.spec.reading.corrections import inline
from dunscaith.spec.reading.env_file import read_dotenv
from dunscaith.spec.reading.layers import Override, node_of
from dunscaith.spec.reading.tree import Node
from dunscaith.spec.template import without_secrets

# The path of a key that is compared whole: a variable, a key of an extension, or any other key.
Key = tuple[str, ...]
MANIFEST = "manifest"


@frozen
class Source:
    kind: str
    path: str
    # Where it was submitted, which is where its relative paths start.
    directory: str
    # Each key's value as YAML, with no secret in it.
    values: Mapping[Key, str] = field(repr=False)
    script: str | None = field(repr=False)
    # When the files that hold its secrets were last written, since their values are not kept.
    secrets_written: Sequence[int]
    # The keys of which a flag has changed a part, as `-- ARGS` does of the command.
    patched: Sequence[Key] = ()

    def with_flags(self, overrides: Sequence[Override]) -> "Source":
        paths = (each.path for each in overrides)
        keys = (key for path in paths if (key := key_of(path)) != path)
        return replace(self, patched=(*self.patched, *dict.fromkeys(keys)))

    def encode(self) -> bytes:
        return json.dumps(vars(self) | {"values": [*self.values.items()]}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Source":
        """Raise ValueError, LookupError or TypeError if the data is damaged."""
        keys = json.loads(data)
        values = {tuple(key): text for key, text in keys["values"]}
        return cls(**keys | {"values": values, "patched": [*map(tuple, keys["patched"])]})


class SourceFile:
    """A file's keys, with the variables of its dotenv files, as they are now."""

    def __init__(self, kind: str, path: str, root: Node, script: str | None = None) -> None:
        self._kind, self._path, self._script = kind, os.path.abspath(path), script
        self.nodes, self._public = _keys(root), _keys(without_secrets(root, (), is_secret=False))
        self.secrets_key = self._launch_key("secrets", "secrets")
        own = self.nodes.get(self.secrets_key)
        written = own.value.items() if own and isinstance(own.value, dict) else ()
        self._secret_files = [self._path] if written else []
        _, variables = self._dotenv(self._launch_key("envFile", "env_file"), "env file")
        for nodes in (self.nodes, self._public):
            nodes |= {
                ("env", k): node_of(v) for k, v in variables.items() if ("env", k) not in nodes
            }
        file, secrets = self._dotenv(
            self._launch_key("secretsFile", "secrets_file"), "secrets file"
        )
        self._secret_files += [file] if file else []
        self.secrets = secrets | {name: node.written for name, node in written}

    def source(self) -> Source:
        values = {key: inline(node) for key, node in self._public.items() if node.value is not None}
        times = [os.stat(each).st_mtime_ns for each in self._secret_files]
        return Source(self._kind, self._path, os.path.abspath("."), values, self._script, times)

    def _launch_key(self, in_job_file: str, in_manifest: str) -> Key:
        return (in_manifest,) if self._kind == MANIFEST else ("extensions", "launch", in_job_file)

    def _dotenv(self, key: Key, kind: str) -> tuple[str, dict[str, str]]:
        """Read the dotenv file that a key names, whose variables then stand for that key."""
        node = self.nodes.get(key)
        if node and is_readable_again(node.written):
            with suppress(BadInputError):
                variables = read_dotenv(kind, node.written)
                del self._public[key]
                return node.written, variables
        return "", {}


def source_of(kind: str, path: str, root: Node, script: str | None = None) -> Source | None:
    return SourceFile(kind, path, root, script).source() if is_readable_again(path) else None


def is_readable_again(path: str) -> bool:
    is_stream = path == "-" or path.startswith(("/dev/fd/", "/dev/std", "/proc/"))
    return not is_stream and os.path.isfile(path)


def key_of(path: Sequence[str]) -> Key:
    return tuple(path[: {"env": 2, "extensions": 3}.get(path[0], 1) if path else 0])


def _keys(root: Node) -> dict[Key, Node]:
    found: dict[Key, Node] = {}
    for key, node in root.value.items() if isinstance(root.value, dict) else ():
        if key == "env" and isinstance(node.value, dict):
            found |= {(key, name): each for name, each in node.value.items()}
        elif key == "extensions" and isinstance(node.value, list):
            for keys in (each.value for each in node.value if isinstance(each.value, dict)):
                space = keys["namespace"].written if "namespace" in keys else ""
                found |= {(key, space, k): each for k, each in keys.items() if k != "namespace"}
        else:
            found[key,] = node
    return found
