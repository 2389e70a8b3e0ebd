"""Describes a job that serves HTTP, and the settings' models that such a job can serve."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, Field

from dunscaith.spec.duration import Duration
from dunscaith.spec.model import Line, Model, Text


class Server(Model):
    """A command that is given a free $PORT, and counts as started once it answers there."""

    # The URL path to request. Any response but a server error means that the server is ready.
    probe: str
    ready_within: Duration
    # The variables that carry its key, which is made at launch and kept as a secret.
    key_names: tuple[str, ...]
    # The server must refuse the probe, which carries no key.
    guarded: bool = False
    # The server may listen on loopback alone, behind a gate that checks each request's key.
    gated: bool = False
    # A server that has been ready has failed if it is then not ready for this long.
    hung_after: Duration | None = None


def _weights(path: str) -> str:
    if not path.startswith("/") or ":" in path:
        raise ValueError("write an absolute path that has no colon")
    return path


class Recipe(Model):
    run: Text | None = None
    image: Line | None = None


class Weights(Recipe):
    weights: Annotated[Line, AfterValidator(_weights)] = Field(
        description="the absolute path of the model's files"
    )


class Serving(Recipe):
    models: Mapping[Line, Weights] = {}
    ready_within: Duration = timedelta(minutes=30)
    hung_after: Duration = timedelta(minutes=2)
    cool_down: Duration = timedelta(minutes=5)
