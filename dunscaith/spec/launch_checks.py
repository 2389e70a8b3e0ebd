"""Merges the dotenv files into a job's variables, and checks the `launch` keys together.

Job files and manifests both use this module.
"""

from collections.abc import Callable, Mapping

from dunscaith.errors import BadInputError
from dunscaith.spec.launch import WORKSPACE, Launch, parse_volume
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.env_file import read_dotenv
from dunscaith.spec.reading.mistakes import KeyPath, key_excerpt

PathOf = Callable[[str], KeyPath]
"""Maps the name of a field of `Launch` to the path of its key in the file that is being read."""


def complete_launch(
    document: Document, path_of: PathOf, env: Mapping[str, str], launch: Launch
) -> tuple[dict[str, str], Launch]:
    """Return the job's `env` and its `launch`, each with the variables of its dotenv file added.

    Also record in `document` any clash between variables, mounts or the names of roles.
    """
    plain = _dotenv(document, "env file", launch.env_file)
    secret = _dotenv(document, "secrets file", launch.secrets_file)
    explicit = {*env, *launch.secrets}
    for name in sorted(plain.keys() & secret.keys() - explicit):
        remedy = f"{key_excerpt(name)} is in the env file too; remove it from one of them"
        document.reject(path_of("secrets_file"), remedy)
    secrets = {name: value for name, value in secret.items() if name not in env}
    secrets |= launch.secrets
    places: dict[KeyPath, Mapping[str, str]] = {("env",): env}
    places |= {(*path_of("roles"), at, "env"): role.env for at, role in enumerate(launch.roles)}
    for path, names in places.items():
        for name in names.keys() & launch.secrets.keys():
            document.reject((*path, name), "it is a secret too; keep it in one place")
    _check_mounts(document, path_of, launch)
    _check_role_names(document, path_of, launch)
    filled = {name: value for name, value in plain.items() if name not in secrets}
    return filled | dict(env), launch.model_copy(update={"secrets": secrets})


def _dotenv(document: Document, kind: str, path: str | None) -> dict[str, str]:
    try:
        if path and path not in document.dotenvs:
            document.dotenvs[path] = read_dotenv(kind, path)
        return document.dotenvs.get(path or "", {})
    except BadInputError as error:
        document.include(error)
        return {}


def _check_mounts(document: Document, path_of: PathOf, launch: Launch) -> None:
    if launch.outputs_s3 and not launch.outputs and document.is_valid(*path_of("outputs")):
        document.reject(path_of("outputs_s3"), "set outputs too, which is what it uploads")
    targets = {path_of("outputs"): launch.outputs, path_of("share"): launch.share}
    for at, volume in enumerate(launch.volumes):
        targets[(*path_of("volumes"), at)] = parse_volume(volume).target
    taken = {WORKSPACE} if launch.snapshot else set()
    for path, target in targets.items():
        if target in taken:
            document.reject(path, "something else is mounted there; choose another path")
        taken.update(filter(None, [target]))


def _check_role_names(document: Document, path_of: PathOf, launch: Launch) -> None:
    names = [role.name for role in launch.roles]
    for at, name in enumerate(names):
        if names.index(name) < at:
            remedy = f"role {names.index(name)} has this name too; give each role its own"
            document.reject((*path_of("roles"), at, "name"), remedy)
