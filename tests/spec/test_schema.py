"""The JSON Schema agrees with the parser."""

import copy
import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from dunscaith.errors import BadInputError
from dunscaith.spec.schema import job_schema
from tests.spec.reading import EVERYTHING, SLURM, read

SCHEMA = json.loads(json.dumps(job_schema([SLURM])))
WHOLE = yaml.safe_load(EVERYTHING.replace(" on:", ' "on":'))
ABSENT = object()
VALUES = [
    *(ABSENT, None, True, -1, 0, 3, 300, 2.5, "", "word", "a\0b", "90m", "0", "-5m", "2d", "1.5G"),
    *("/path", "s3://b/p?q", "SIGTERM", "SIGKILL", "hold", "restart", "torchrun", "launch"),
    *([], [""], ["word"], [3], ["failed"], ["unknown"], {}, {"word": "x"}, {"DISPATCH_X": "x"}),
]
# What depends on a second key or on the arithmetic of a value, which the schema leaves out.
BEYOND_THE_SCHEMA = (
    *("contradict", "differs", "covers it already", "has it too", "shorter grace", "at least 1s"),
    *(
        "at least 2s",
        "command, urls or both",
        "Apprise URL",
        "node's name",
        "--nproc-per-node",
        "torchrun has no",
    ),
)


def places(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))
    if isinstance(value, dict):
        yield from ((*path, key) for key in ("novel", "budget", "for") if key not in value)


def changed(path, value):
    document = parent = copy.deepcopy(WHOLE)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    if value is ABSENT:
        del parent[path[-1]]
    return document


def test_it_is_a_schema():
    Draft202012Validator.check_schema(SCHEMA)
    assert Draft202012Validator(SCHEMA).is_valid(WHOLE)


@pytest.mark.parametrize("path", list(places(WHOLE)), ids=lambda path: "/".join(map(str, path)))
def test_both_give_one_verdict_on_any_value_at_any_place(path):
    for value in VALUES:
        document, refusal = changed(path, value), ""
        try:
            read(json.dumps(document), "job.json")
        except BadInputError as error:
            refusal = str(error)
        if not any(words in refusal for words in BEYOND_THE_SCHEMA):
            assert Draft202012Validator(SCHEMA).is_valid(document) == (not refusal), (
                value,
                refusal,
            )
