"""A command that answers HTTP, and the settings of the models that can be served."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, Field

from dunscaith.spec.duration import Duration
from dunscaith.spec.model import Line, Model, Text


class Server(Model):
    """The command is given a free $PORT, and has not started until it answers there."""

    # The path to ask for. Any answer but a server error will do.
    probe: str
    ready_within: Duration
    # The variables that carry its key, which is made at launch and kept as a secret.
    key_names: tuple[str, ...]
    # It must refuse the probe, which bears no key.
    guarded: bool = False
    # It may listen on loopback alone, behind a gate that asks every request for the key.
    gated: bool = False
    # Once it has been ready, it has failed if it is not ready for this long.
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
