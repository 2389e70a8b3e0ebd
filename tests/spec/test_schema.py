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
VALIDATOR = Draft202012Validator(SCHEMA)
# Each section is tried in a small file of its own, since thousands of files are read.
SMALL = {"command": ["fit"], "nodes": 3}
PARTS = {
    "top": {key: WHOLE[key] for key in WHOLE if key not in ("recovery", "extensions")},
    "recovery": SMALL | {"recovery": WHOLE["recovery"]},
    **{each["namespace"]: SMALL | {"extensions": [each]} for each in WHOLE["extensions"]},
}
ABSENT = object()
VALUES = [
    *(ABSENT, None, True, -1, 0, 3, 300, 2.5, "", "word", "a\0b", "90m", "0", "-5m", "2d", "1.5G"),
    *("/path", "s3://b/p?q", "SIGTERM", "SIGKILL", "hold", "restart", "torchrun", "launch", "all"),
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


PLACES = {
    "/".join(map(str, (name, *path))): (part, path)
    for name, part in PARTS.items()
    for path in places(part)
    if name == "top" or path[0] in ("recovery", "extensions")
}


def changed(part, path, value):
    document = parent = copy.deepcopy(part)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    if value is ABSENT:
        del parent[path[-1]]
    return document


def test_it_is_a_schema():
    Draft202012Validator.check_schema(SCHEMA)
    for document in (WHOLE, *PARTS.values()):
        assert VALIDATOR.is_valid(document)
        assert read(json.dumps(document), "job.json")


@pytest.mark.parametrize(("part", "path"), PLACES.values(), ids=PLACES)
def test_both_give_one_verdict_on_any_value_at_any_place(part, path):
    for value in VALUES:
        document, refusal = changed(part, path, value), ""
        try:
            read(json.dumps(document), "job.json")
        except BadInputError as error:
            refusal = str(error)
        if not any(words in refusal for words in BEYOND_THE_SCHEMA):
            assert VALIDATOR.is_valid(document) == (not refusal), (value, refusal)
