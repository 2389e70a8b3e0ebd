"""YAML and JSON as text: scalars, documents, anchors, encodings and limits."""

import codecs
import json

import pytest
import yaml

from dunscaith.spec.reading.mistakes import MOST_SHOWN
from dunscaith.spec.reading.tree import MOST_BYTES, MOST_LEVELS, MOST_VALUES
from tests.spec.reading import EVERYTHING, SMALLEST, read, refusal

AS_JSON = json.dumps(yaml.safe_load(EVERYTHING.replace(" on:", ' "on":')), ensure_ascii=False)


@pytest.fixture(params=["libyaml", "python"])
def _either_parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml, "__with_libyaml__", False)


pytestmark = pytest.mark.usefixtures("_either_parser")


@pytest.mark.parametrize(
    "word",
    ["yes", "No", "on", "off", "y", "n", "2030-02-01", "10:30:00", "1_000", "0b11", "=", "<<"],
)
def test_what_only_yaml_1_1_converts_is_a_string(word):
    assert read(f"{SMALLEST}env: {{A: {word} }}").file.env == {"A": word}


@pytest.mark.parametrize(
    "word", ["1", "-1", "1.10", "1e3", ".5", "007", "0x1F", "0o7", ".inf", ".nan", "TRUE", "false"]
)
def test_what_yaml_1_2_converts_is_a_string_only_in_quotes(word):
    assert f"/name is {word}; quote it" in refusal(f"{SMALLEST}name: {word}")
    for written in (f"'{word}'", f'"{word}"', f"!!str {word}", f">-\n  {word}"):
        assert read(f"{SMALLEST}name: {written}").file.name == word


def test_keys_are_kept_as_written():
    env = read(SMALLEST + "env: {NO: a, true: b, 01: c, 1: d, null: e, '<<': f}").file.env
    assert list(env) == ["NO", "true", "01", "1", "null", "<<"]


@pytest.mark.parametrize("written", ["16", "+16", "0x10", "0o20", "!!int '16'"])
def test_integers(written):
    assert read(f"command: [a]\nnodes: {written}").file.nodes == 16


@pytest.mark.parametrize("written", ["010", "08", "2.0", "1e1", "1_0", "1:30", "true", "9" * 5000])
def test_no_other_scalar_becomes_an_integer(written):
    assert f"line 2: /nodes is {written[:9]}" in refusal(f"command: [a]\nnodes: {written}").replace(
        '"', ""
    )


@pytest.mark.parametrize(
    "form",
    ["---\n{}", "{}---\n", "{}...\n", "{}--- # end\n---\n", "%YAML 1.2\n---\n{}", "\n\n{}\n"],
)
def test_markers_around_one_document(form):
    assert read(form.format(SMALLEST)) == read(SMALLEST)


def test_anchors():
    file = read("command: [a, &n fit]\nnodes: &c 2\ngpusPerNode: *c\nenv: {*n : *n}").file
    assert (file.gpus_per_node, file.env) == (2, {"fit": "fit"})


def test_a_merge_yields_to_own_keys_and_to_earlier_sources():
    text = SMALLEST + "env: {A: own, <<: [{A: first, B: first}, {B: second, C: second}]}"
    assert read(text).file.env == {"A": "own", "B": "first", "C": "second"}


def test_a_rule_can_be_merged_into_another():
    text = SMALLEST + (
        "recovery:\n  rules:\n"
        "    - &retry {on: [preempted], action: requeue, budget: 4}\n"
        "    - {<<: *retry, on: [node-lost]}\n"
    )
    second = read(text).file.recovery.rules[1]
    assert (second.on, second.action, second.budget) == (("node-lost",), "requeue", 4)


BAD_YAML = {
    "nodes: 1": "line 3: /nodes is given twice, first on line 2",
    "'nodes': 1": "/nodes is given twice",
    "env: {K: a, K: b}": "/env/K is given twice",
    "env: {<<: {}, <<: {}}": "/env/<< is given twice",
    "env: {<<: {K: a, K: b}}": "K is given twice",
    "env: {<<: word}": "merge a mapping",
    "<<: {colour: red}": 'unknown object member name "colour"',
    "---\nname: other": "line 4: a second document",
    "--- null": "line 3: a second document",
    "--- ''": "a second document",
    "name: *gone": "line 3: /name: this alias has no finished anchor",
    "env: &e {A: *e}": "no finished anchor",
    "name: !!binary aGk=": "line 3: remove the tag",
    "name: !!python/name:os.getcwd ''": "remove the tag",
    "env: !!set {A}": "remove the tag",
    "gpusPerNode: !!int two": "remove the tag",
    "name: !%ed%a0%80 a": "quote",
    "name: {{ template }}": "a key must be a string",
    "name: a: b": "line 3: not valid YAML",
    "name: 'open\n\n": "not valid YAML",
    "```": "remove the Markdown fence",
    "name:\xa0a\nworkDir: b": "replace the no-break space",
    "env:\n\tA: b": "indent with spaces",
    'workDir: "C:\\data"': "use single quotes",
    'name: "\\Uffffffff"': "use single quotes",
    "name: a\x07": 'line 3: remove the control character, or write it as "\\u0007"',
    "name: 'a\x85b'": "remove the control character",
}


@pytest.mark.parametrize(("line", "message"), BAD_YAML.items(), ids=map(ascii, BAD_YAML))
def test_bad_yaml(line, message):
    assert message in refusal(SMALLEST + line)


@pytest.mark.parametrize("name", ["job.json", "job.yaml", "job.JSON", "job.text", "-"])
def test_json_reads_as_the_same_job_under_any_name(name):
    assert read(AS_JSON, name) == read(EVERYTHING)
    assert read(json.dumps(json.loads(AS_JSON), ensure_ascii=True), name) == read(EVERYTHING)


BAD_JSON = {
    '"nodes": 2': "line 4: /nodes is given twice, first on line 3",
    '"n\\u006fdes": 2': "/nodes is given twice",
    '"env": {"K": "a",\n"K": "b"}': "line 5: /env/K is given twice, first on line 4",
    '"Name": "a"': 'line 4: /Name: unknown object member name "Name"',
    '"<<": {}': 'unknown object member name "<<"',
    '"timeLimit": 60': "line 4: /timeLimit is 60; write a duration",
    '"gpusPerNode": 1.0': "/gpusPerNode is 1.0; write a whole number",
    '"gpusPerNode": 01': "line 4: not valid JSON",
    '"name": NaN': "line 4: not valid JSON",
    '"name": "\\ud800"': "lone surrogate",
    '"env": {"\\ud800": "a"}': "lone surrogate",
    '"name": "a",': "no trailing commas",
    "// a comment": "no comments",
    '"name": "a"} {': "not valid JSON: Extra data",
}


@pytest.mark.parametrize(("line", "message"), BAD_JSON.items(), ids=BAD_JSON)
def test_bad_json(line, message):
    assert message in refusal(f'{{\n"command": ["a"],\n"nodes": 1,\n{line}\n}}', "job.json")


@pytest.mark.parametrize("text", [SMALLEST, ""])
def test_a_json_file_must_be_json(text):
    assert "line 1: not valid JSON" in refusal(text, "job.json")


ENCODINGS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (b"", "utf-16-le"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
def test_a_file_reads_the_same_from_any_editor(mark, encoding, ending):
    def saved(text: str) -> bytes:
        return mark + text.replace("\n", ending).encode(encoding)

    assert read(saved(EVERYTHING)) == read(EVERYTHING)
    assert read(saved(json.dumps(json.loads(AS_JSON), indent="\t")), "a.json") == read(EVERYTHING)
    assert "line 3: /colour" in refusal(saved(SMALLEST + "colour: red\n"))
    assert "line 3: /colour" in refusal(saved('{\n\n"colour": 1}'), "job.json")


def test_another_encoding_is_not_guessed():
    message = refusal((SMALLEST + "name: größe").encode("latin-1"))
    assert "line 3: not valid UTF-8 text; save the file as UTF-8" in message


def test_the_limit_on_size():
    padding = "#" * (MOST_BYTES - len(SMALLEST))
    assert "limit of 1 MiB" in refusal(SMALLEST + padding + "#")
    if yaml.__with_libyaml__:
        assert read(SMALLEST + padding) == read(SMALLEST)


@pytest.mark.parametrize("name", ["job.yaml", "job.json"])
def test_the_limit_on_nesting(name):
    assert "is a list" in refusal("[" * MOST_LEVELS + "]" * MOST_LEVELS, name)
    for levels in (MOST_LEVELS + 1, 400_000):
        assert "limit of 32 levels" in refusal("[" * levels + "]" * levels, name)


def test_aliases_count_towards_nesting():
    chain = "".join(f"k{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
    assert "limit of 32 levels" in refusal("k0: &a0 []\n" + chain)


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_the_limit_on_alias_growth(form):
    levels = (f"k{n + 1}: &a{n + 1} " + form.format(f"*a{n}, " * 9) for n in range(12))
    assert "limit of 50000 keys and values" in refusal("k0: &a0 {a: b}\n" + "\n".join(levels))


def test_a_long_string_counts_each_time_it_is_used():
    assert "limit of 1 MiB" in refusal(f"command: [&s {'x' * 10_000}{', *s' * 200}]\nnodes: 1")


def test_the_limit_on_values():
    text = json.dumps({"nodes": 1, "command": ["a"] * MOST_VALUES})
    assert "limit of 50000 keys and values" in refusal(text, "job.json")


def test_a_refusal_fits_a_screen_or_two():
    lines = refusal(SMALLEST + "".join(f"key{n}: a\n" for n in range(500))).splitlines()
    assert len(lines) == MOST_SHOWN + 1
    assert "more mistakes" in lines[-1]
