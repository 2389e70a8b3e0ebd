"""Seeded property tests: the same examples on every run."""

import copy
import json
import string
from datetime import timedelta

import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dunscaith.errors import BadInputError
from dunscaith.spec.duration import format_duration, parse_duration, parse_nanoseconds
from dunscaith.spec.size import format_size, parse_size
from tests.spec.reading import EVERYTHING, read, refusal

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)

DOCUMENT = yaml.safe_load(EVERYTHING.replace(" on:", ' "on":'))
UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
SYNTAX = [*"[]{}:,-?&*!|>'\"#%@`\\\n\t\r\0 ~", "<<: ", "&a ", "*a", "---\n", "!!int ", "\ufeff"]
ALPHABET = string.printable + "\x01\x1b\x7f\x85\xa0\u2028\u200b\ufeff\uffffé字🚀"

texts = st.text(ALPHABET, max_size=20)
names = texts.filter(lambda name: name and "=" not in name and not name.startswith("DISPATCH_"))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths(item, (*path, key))


def at(document, path):
    return at(document[path[0]], path[1:]) if path else document


PLACES = list(paths(DOCUMENT))
MODELS = [path for path in PLACES if isinstance(at(DOCUMENT, path), dict) and path != ("env",)]


def assert_read_or_refused(data: str | bytes, name: str) -> None:
    try:
        outcome = read(data, name)
    except BadInputError as error:
        outcome = str(error).split("\n")
    if isinstance(outcome, list):
        assert all(line.startswith(f"job file {name}: ") and line.isprintable() for line in outcome)
    else:
        assert outcome.file.command[0]


@seeded
@given(st.lists(texts, max_size=4), st.dictionaries(names, texts, max_size=4))
def test_text_arrives_unchanged(arguments, env):
    document = {"command": ["fit", *arguments], "nodes": 1, "env": env}
    as_yaml = yaml.safe_dump(document, default_style='"')
    for file in (read(json.dumps(document), "job.json").file, read(as_yaml).file):
        assert (list(file.command[1:]), file.env) == (arguments, env)


@seeded
@given(st.sampled_from(MODELS), st.text(string.ascii_letters, max_size=8).map("x{}".format), values)
def test_an_unknown_key_is_refused_at_every_level(path, key, value):
    document = copy.deepcopy(DOCUMENT)
    at(document, path)[key] = value
    assert f'unknown object member name "{key}"' in refusal(yaml.safe_dump(document))


@seeded
@given(st.sampled_from(PLACES[1:]), values)
def test_any_value_in_any_place_is_read_or_refused(path, value):
    document = copy.deepcopy(DOCUMENT)
    at(document, path[:-1])[path[-1]] = value
    assert_read_or_refused(json.dumps(document), "job.json")
    assert_read_or_refused(yaml.safe_dump(document), "job.yaml")


@seeded
@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 9), st.sampled_from(SYNTAX))))
def test_a_mangled_file_is_read_or_refused(edits):
    for text, name in ((EVERYTHING, "job.yaml"), (json.dumps(DOCUMENT), "job.json")):
        for start, length, piece in edits:
            text = text[:start] + piece + text[start + length :]
        assert_read_or_refused(text, name)


@seeded
@given(st.binary(max_size=40), st.sampled_from(["job.yaml", "job.json"]))
def test_any_bytes_are_read_or_refused(data, name):
    assert_read_or_refused(data, name)


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 10**5), st.sampled_from(list(UNITS))), min_size=1, max_size=9)
)
def test_a_duration_is_the_sum_of_its_terms(terms):
    text = "".join(f"{count}{unit}" for count, unit in terms)
    assert parse_nanoseconds(text) == sum(count * UNITS[unit] for count, unit in terms)


@seeded
@given(st.timedeltas(timedelta(0), timedelta(hours=2562047)))
def test_a_duration_survives_being_written(duration):
    assert parse_duration(format_duration(duration)) == duration


@seeded
@given(st.integers(1, 1024**3))
def test_a_size_survives_being_written(mebibytes):
    assert parse_size(format_size(mebibytes)) == mebibytes
