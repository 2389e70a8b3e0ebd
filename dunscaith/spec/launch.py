"""The `launch` extension: how a job starts, and with what."""

import re
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Annotated, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt

from dunscaith.spec.duration import Duration
from dunscaith.spec.model import (
    NOTHING_IS_NONE,
    Argv,
    Count,
    Line,
    Model,
    PositiveCount,
    Text,
    matching,
)
from dunscaith.spec.resources import HIGHEST_PRIORITY, Resources
from dunscaith.spec.variables import Variables
from dunscaith.spec.words import BATCH

WORKSPACE = "/workspace"
DEFAULT_DEBUG = timedelta(hours=1)
MOST_ROLES = 32

_LABEL = "[a-z0-9-]{1,40}"
_VOLUME = re.compile(r"([A-Za-z0-9][\w.-]*|/[^:]*):(/[^:]*)(:ro)?", re.ASCII)


def _lines(value: object) -> object:
    return value.rstrip("\n").split("\n") if isinstance(value, str) else value


def _label(text: str) -> str:
    if not re.fullmatch(_LABEL, text):
        raise ValueError("write at most 40 lowercase letters, digits and dashes")
    return text


def _mount_point(text: str) -> str:
    path = PurePosixPath("/", text.lstrip("/"))
    if not text.startswith("/") or len(path.parts) < 2 or ".." in path.parts:
        raise ValueError("write an absolute path inside the image, such as /data")
    return str(path)


class Volume(NamedTuple):
    # A name from the settings, or a directory.
    source: str
    target: str
    read_only: bool


def parse_volume(text: str) -> Volume:
    if not (match := _VOLUME.fullmatch(text)):
        raise ValueError("write NAME:/mount/path, with :ro after it to mount it read-only")
    return Volume(match[1], _mount_point(match[2]), bool(match[3]))


def _volume(text: str) -> str:
    parse_volume(text)
    return text


class BucketAddress(NamedTuple):
    # None means Amazon S3.
    endpoint: str | None
    bucket: str
    prefix: str


def parse_bucket(url: str) -> BucketAddress:
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("write it with no credentials, no query and no fragment")
    path = f"{parts.netloc}{parts.path}" if parts.scheme == "s3" else unquote(parts.path)
    bucket, _, prefix = path.strip("/").partition("/")
    if parts.scheme not in ("http", "https", "s3") or not (parts.netloc and bucket):
        raise ValueError("write https://ENDPOINT/BUCKET/PREFIX, or s3://BUCKET/PREFIX for Amazon's")
    endpoint = None if parts.scheme == "s3" else f"{parts.scheme}://{parts.netloc}"
    return BucketAddress(endpoint, bucket, prefix)


def _bucket(url: str) -> str:
    parse_bucket(url)
    return url


def _positive(duration: timedelta) -> timedelta:
    if not duration:
        raise ValueError("write a duration that is more than zero, or leave it out")
    return duration


def _debug(value: object) -> object:
    return (DEFAULT_DEBUG if value else timedelta()) if isinstance(value, bool) else value


def _check_role_count(roles: tuple["Role", ...]) -> tuple["Role", ...]:
    if len(roles) > MOST_ROLES:
        raise ValueError(f"write at most {MOST_ROLES} roles")
    return roles


Label = Annotated[Text, AfterValidator(_label), matching(_LABEL)]
MountPoint = Annotated[Line, AfterValidator(_mount_point)]
VolumeText = Annotated[Line, AfterValidator(_volume)]
Ttl = Annotated[Duration, AfterValidator(_positive)]
Priority = Annotated[StrictInt, Field(ge=1, le=HIGHEST_PRIORITY)]
ShellLines = Annotated[tuple[Text, ...], BeforeValidator(_lines, tuple[Text, ...] | Text)]
FEW_ROLES = AfterValidator(_check_role_count)


class Bucket(Model):
    url: Annotated[Line, AfterValidator(_bucket)] = Field(
        description="such as https://ENDPOINT/BUCKET/PREFIX"
    )
    region: Line | None = None
    access_key: Line = Field(repr=False)
    secret_key: Line = Field(repr=False)


class Role(Resources):
    name: Label
    command: Argv = ()
    replicas: PositiveCount = 1
    gpus_per_node: Count | None = None
    env: Variables = Field(default={}, repr=False)
    image: Line | None = None


class Launch(Model):
    launcher: Literal["torchrun", "batch"] | None = None
    setup: ShellLines = ()
    prepare_job: ShellLines = ()
    prepare_node: ShellLines = ()
    clean_up_node: ShellLines = ()
    log_dir: Line | None = None
    result_file: Line | None = None
    description: Text = ""
    env_file: Line | None = None
    secrets_file: Line | None = None
    secrets: Variables = Field(default={}, repr=False)
    snapshot: StrictBool = False
    image: Line | None = None
    volumes: tuple[VolumeText, ...] = ()
    share: MountPoint | None = None
    outputs: MountPoint | None = None
    outputs_s3: Bucket | None = None
    roles: Annotated[tuple[Role, ...], FEW_ROLES] = ()
    ttl: Ttl | None = None
    queue: StrictBool = True
    priority: Priority | None = None
    debug: Annotated[Duration | None, BeforeValidator(_debug, Duration | bool), NOTHING_IS_NONE] = (
        None
    )

    @property
    def is_batch(self) -> bool:
        return self.launcher == BATCH
