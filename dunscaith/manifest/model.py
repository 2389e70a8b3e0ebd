"""The manifest's models. Checks that involve several keys are in `kinds`."""

import re
from enum import StrEnum
from functools import partial
from typing import Annotated, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    StrictFloat,
)

from dunscaith.spec.launch import FEW_ROLES, Bucket, Label, MountPoint, Priority, Ttl, VolumeText
from dunscaith.spec.model import NOT_EMPTY, Count, Line, Model, PositiveCount, Text
from dunscaith.spec.resources import ANY_GPU
from dunscaith.spec.spelling import one_of
from dunscaith.spec.variables import Variables

MOST_REPLICAS = 1000


class Kind(StrEnum):
    JOB = "job"
    DEV = "dev"
    SERVE = "serve"
    BOX = "box"


class Ide(StrEnum):
    JUPYTER = "jupyter"
    VSCODE = "vscode"


class Gpus(NamedTuple):
    type: str | None
    number: int


def _gpus(value: object) -> Gpus:
    match = isinstance(value, str) and re.fullmatch(r"([\w.+-]+)(?::([1-9][0-9]{0,3}))?", value)
    if not match or (match[1].isdecimal() and not match[2]):
        raise ValueError("write TYPE or TYPE:COUNT, such as h100:8; `dunscaith gpus` lists them")
    return Gpus(None if match[1] == ANY_GPU else match[1], int(match[2] or 1))


def _shell_command(value: object) -> object:
    if isinstance(value, list):
        raise ValueError("write one shell command, such as torchrun train.py")
    if isinstance(value, str) and not value.strip():
        raise ValueError("write a shell command")
    return value


def _named_volume(text: str) -> str:
    if text.startswith("/"):
        raise ValueError("write NAME:/mount/path, with the name of a volume from the settings")
    return text


_Run = Annotated[Text, BeforeValidator(_shell_command)]
_Amount = Annotated[StrictFloat, Field(gt=0, le=1_000_000, allow_inf_nan=False)]


class Part(Model):
    """The base of the manifest's models, whose keys are in snake_case."""

    model_config = ConfigDict(alias_generator=str)


class ManifestBucket(Bucket):
    model_config = ConfigDict(alias_generator=str)


class Sizing(Part):
    gpu: Annotated[Gpus, PlainValidator(_gpus)] | None = None
    cpu: _Amount | None = None
    memory: _Amount | None = None


class ManifestRole(Part):
    name: Label
    image: Line | None = None
    run: _Run | None = None
    resources: Sizing = Field(default_factory=Sizing)
    replicas: PositiveCount = 1
    env: Variables = Field(default={}, repr=False)


class Replicas(Part):
    min: Count = 1
    max: Annotated[PositiveCount, Field(le=MOST_REPLICAS)] = 1


class Serve(Part):
    model: Line | None = None
    served_name: Line | None = None
    replicas: Replicas = Field(default_factory=Replicas)
    open: StrictBool = False


class Dev(Part):
    ide: Annotated[Ide, BeforeValidator(partial(one_of, words=tuple(Ide)))] = Ide.JUPYTER


class Manifest(Part):
    kind: Annotated[Kind, BeforeValidator(partial(one_of, words=tuple(Kind)))] = Field(
        description=f"one of {', '.join(Kind)}, or pass --kind"
    )
    name: Label | None = None
    description: Text = ""
    image: Line | None = None
    run: _Run | None = None
    workdir: Line | None = None
    outputs: MountPoint | None = None
    outputs_s3: ManifestBucket | None = None
    share: MountPoint | None = None
    ttl: Ttl | None = None
    resources: Sizing = Field(default_factory=Sizing)
    nodes: PositiveCount = 1
    max_restarts: Count = 0
    roles: Annotated[tuple[ManifestRole, ...], NOT_EMPTY, FEW_ROLES] = ()
    debug: StrictBool = False
    env: Variables = Field(default={}, repr=False)
    secrets: Variables = Field(default={}, repr=False)
    env_file: Line | None = None
    secrets_file: Line | None = None
    volumes: tuple[Annotated[VolumeText, AfterValidator(_named_volume)], ...] = ()
    queue: StrictBool = True
    priority: Priority | None = None
    serve: Serve = Field(default_factory=Serve)
    dev: Dev = Field(default_factory=Dev)
