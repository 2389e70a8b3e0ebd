"""Reads a manifest from text, as `launch` does."""

import pytest
import yaml

from dunscaith.errors import BadInputError
from dunscaith.manifest.load import read_manifest
from dunscaith.spec.settings import Settings
from tests.spec.reading import SLURM

# The least that each kind needs.
SMALLEST = {
    "job": {"run": "python fit.py"},
    "box": {},
    "dev": {},
    "serve": {"resources": {"gpu": "h100"}, "serve": {"model": "tiny"}},
}


def manifest(kind="job", **keys):
    return yaml.safe_dump({"kind": kind, **SMALLEST[kind], **keys}, sort_keys=False)


def read(text, *overrides, settings=None):
    data = text.encode() if isinstance(text, str) else text
    return read_manifest(data, "m.yaml", [SLURM], settings or Settings(), overrides)


def refusal(text, *overrides):
    with pytest.raises(BadInputError) as caught:
        read(text, *overrides)
    return str(caught.value)
