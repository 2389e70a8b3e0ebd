"""The top level and the rules. The verdicts are model-labelled from the format's description."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from dunscaith.errors import BadInputError
from dunscaith.spec.load import load_job
from dunscaith.spec.settings import Settings
from dunscaith.spec.words import Action, Cause
from tests.spec.reading import EVERYTHING, SMALLEST, extension, read, refusal, rules


def test_every_key_is_read():
    file = read(EVERYTHING).file
    assert file.model_dump(mode="json") == {
        "name": "größe 🚀",
        "command": ["torchrun", "--nproc-per-node=4", "fit.py", "--lr", "0.1"],
        "env": {"TRACKING": "offline"},
        "workDir": "/projects/fit",
        "nodes": 3,
        "gpusPerNode": 4,
        "procsPerNode": 4,
        "timeLimit": "10h30m",
        "checkpoint": "s3://models/fit",
        "recovery": {
            "rules": [
                {"on": ["preempted", "node-lost"], "action": "requeue", "budget": 5, "for": None},
                {"on": ["time-limit"], "action": "hold", "budget": None, "for": "45m"},
                {"on": ["out-of-memory"], "action": "escalate", "budget": None, "for": None},
            ]
        },
    }


@pytest.mark.parametrize(
    "line",
    [
        "env:",
        "env: {}",
        "env: ~",
        "extensions:",
        "extensions: []",
        "recovery:",
        "recovery: {rules: }",
        "recovery: {rules: []}",
        'name: ""',
        "name: null",
        'workDir: ""',
        "timeLimit: 0s",
        'timeLimit: "0"',
        "gpusPerNode: 0",
        "procsPerNode: 0",
    ],
)
def test_an_empty_or_zero_key_is_as_if_left_out(line):
    assert read(SMALLEST + line) == read(SMALLEST)


@pytest.mark.parametrize("place", ["/saved/two words", "/a?b#c@d", "s3://b", "s3://b.c-d/e/f@g"])
def test_checkpoints(place):
    assert read(f"{SMALLEST}checkpoint: '{place}'").file.checkpoint == place


def test_only_the_program_must_not_be_empty():
    assert read('command: [printf, "", " "]\nnodes: 1').file.command == ("printf", "", " ")


def test_only_the_exact_prefix_is_reserved():
    env = read(SMALLEST + "env: {DISPATCH: a, dispatch_x: b, X_DISPATCH_: ''}").file.env
    assert env == {"DISPATCH": "a", "dispatch_x": "b", "X_DISPATCH_": ""}


@pytest.mark.parametrize("action", Action)
@pytest.mark.parametrize("cause", Cause)
def test_any_cause_can_have_any_action(cause, action):
    budget = 2 if action.has_budget else None
    text = rules(f"on: [{cause}], action: {action}" + (", budget: 2" if budget else ""))
    (rule,) = read(text).file.recovery.rules
    assert (rule.on, rule.action, rule.budget) == ((cause,), action, budget)


BAD_LINES = {
    "colour: red": 'line 3: /colour: unknown object member name "colour"; remove it',
    "gpuspernode: 1": 'name "gpuspernode"; did you mean "gpusPerNode"?',
    "time_limit: 1h": 'name "time_limit"; did you mean "timeLimit"?',
    "work_dir:": 'unknown object member name "work_dir"',
    "Extensions: []": 'did you mean "extensions"?',
    "partition: gpu": 'move it under extensions, to an item with "namespace: slurm"',
    "recovery: {rule: []}": '/recovery/rule: unknown object member name "rule"; did you mean',
    "recovery: []": "/recovery is an empty list; write a mapping",
    "recovery: {rules: {on: [held]}}": "/recovery/rules is a mapping; write a list",
    "recovery: {rules: [held]}": '/recovery/rules/0 is "held"; write a mapping',
    "name: 2024": "/name is 2024; quote it",
    "name: [a]": "/name is a list; write one string",
    "workDir: ~": "/workDir is ~; YAML reads that as no value",
    "checkpoint: ~": "/checkpoint is ~; YAML reads that as no value",
    "gpusPerNode: -2": "/gpusPerNode is -2; write a number that is at least 0",
    "procsPerNode: -1": "/procsPerNode is -1; write a number that is at least 0",
    "gpusPerNode: 4294967296": "at most 2147483647",
    "env: [A]": "/env is a list; write a mapping",
    "env: {SEED: 7}": "/env/SEED is not a string; quote it",
    "env: {DEBUG: true}": "/env/DEBUG is not a string; quote it",
    "env: {A: }": '/env/A is empty; write a string, or ""',
    'env: {A: "\\0"}': "remove the NUL",
    'env: {"\\0": a}': "remove the NUL",
    'env: {"": a}': "name may not be empty",
    'env: {"K=V": a}': 'may not contain "="',
    "env: {DISPATCH_ATTEMPT: a}": "begin with DISPATCH_ are reserved",
    "timeLimit: 7200": '/timeLimit is 7200; write a duration such as "90m" or "12h" (a bare number',
    "timeLimit: 0": "a bare number would be nanoseconds",
    "timeLimit: 1.5": "a bare number would be nanoseconds",
    "timeLimit: 08:00:00": '/timeLimit is "08:00:00"; write "8h"',
    "timeLimit: 1-12:30:00": 'write "36h30m"',
    "timeLimit: 3d": 'write "72h"',
    "timeLimit: 1d6h": 'write "30h"',
    "timeLimit: 1w": 'write "168h"',
    "timeLimit: -5m": '/timeLimit is "-5m"; write a duration such as "90m" or "12h", which is not',
    "checkpoint: saved": '/checkpoint is "saved"; write an absolute path',
    "checkpoint: ~/saved": "write an absolute path",
    "checkpoint: gs://b/p": "write an absolute path or an s3://",
    "checkpoint: s3:///p": "with a bucket's name",
    "checkpoint: s3://b/p?v=2": "no query",
    "checkpoint: s3://b/p#top": "no fragment",
    "checkpoint: s3://me@b/p": "no credentials",
    "extensions: {slurm: {}}": "/extensions is a mapping; write a list",
    "extensions: [slurm]": '/extensions/0 is "slurm"; write a mapping',
    "extensions: [{qos: a}]": "/extensions/0/namespace is missing; write one of launch,",
    "extensions: [{namespace: lsf}]": 'is "lsf"; write one of launch, resilience, sweep, slurm',
    "extensions: [{namespace: Slurm}]": 'did you mean "slurm"?',
    "extensions: [{namespace: [slurm]}]": "/extensions/0/namespace is a list",
    "extensions: [{namespace: slurm}, {namespace: slurm}]": "/extensions/1/namespace is",
}
BAD_FILES = {
    "": "the file is empty",
    "# nothing\n": "the file is empty",
    "[a, b]": "the file is a list; write a mapping",
    "words": "write a mapping",
    "nodes: 2": "/command is missing; add it",
    "command: [fit]": "/nodes is missing; add it",
    "command:\nnodes: 1": "/command is empty; write a list",
    "command: []\nnodes: 1": "/command is an empty list",
    "command: sh fit.sh\nnodes: 1": '/command is "sh fit.sh"; write a list',
    "command: [fit, --epochs, 3]\nnodes: 1": "/command/2 is 3; quote it",
    'command: ["", a]\nnodes: 1': "the program, and must not be empty",
    'command: [fit, "\\0x"]\nnodes: 1': "remove the NUL",
    "command: [fit]\nnodes: 0": "line 2: /nodes is 0; write a number that is at least 1",
    "command: [fit]\nnodes: '4'": '/nodes is "4"; write a whole number, without quotes',
    "command: [fit]\nnodes:": "/nodes is empty; write a whole number",
}
BAD_RULES = {
    "on: [held], action: escalate, tries: 1": '/0/tries: unknown object member name "tries"',
    "on: [held], action: hold, hold_for: 1h": 'unknown object member name "hold_for"',
    "action: escalate": "/recovery/rules/0/on is missing",
    "on: [held]": "/recovery/rules/0/action is missing; add it: one of restart,",
    "on: [], action: hold": "/on is an empty list; give it at least one item",
    "on: held, action: hold": '/on is "held"; write a list',
    "on: [none], action: hold": '/on/0 is "none"; remove it',
    "on: [held, duplicate], action: hold": '/on/1 is "duplicate"; remove it',
    "on: [oom], action: hold": "out-of-memory",
    "on: [node_lost], action: hold": 'did you mean "node-lost"?',
    "on: [[held]], action: hold": "/on/0 is a list",
    "on: [held], action: Hold": 'did you mean "hold"?',
    "on: [held], action: restart": "/budget is missing; say how many times to restart",
    "on: [held], action: requeue": "/budget is missing",
    "on: [held], action: resubmit, budget: 0": "/budget is 0; say how many times to resubmit",
    "on: [held], action: resubmit, budget: true": "/budget is true; write a whole number",
    "on: [held], action: hold, budget: 2": "hold has no budget",
    "on: [held], action: escalate, budget: 0": "escalate has no budget",
    "on: [held], action: restart, budget: 1, for: 2h": '/for is "2h"; remove it',
    "on: [held], action: escalate, for: 0s": "only hold has a deadline",
    "on: [held], action: hold, for: 60": "/recovery/rules/0/for is 60; write a duration",
    "on: [held], action: hold, for: -1s": "not negative",
}


@pytest.mark.parametrize(("line", "message"), BAD_LINES.items(), ids=BAD_LINES)
def test_a_bad_line(line, message):
    (said,) = refusal(SMALLEST + line).splitlines()
    assert message in said
    assert said.startswith("job file job.yaml: line 3: ")


@pytest.mark.parametrize(("text", "message"), BAD_FILES.items(), ids=BAD_FILES)
def test_a_bad_file(text, message):
    (said,) = refusal(text).splitlines()
    assert message in said


@pytest.mark.parametrize(("rule", "message"), BAD_RULES.items(), ids=BAD_RULES)
def test_a_bad_rule(rule, message):
    (said,) = refusal(rules(rule)).splitlines()
    assert message in said
    assert said.startswith("job file job.yaml: line 5: ")


def test_a_cause_belongs_to_one_rule():
    text = rules("on: [held, unknown], action: escalate", "on: [unknown], action: hold")
    assert 'line 6: /recovery/rules/1/on/0 is "unknown"; rule 0 covers it' in refusal(text)


def test_every_mistake_is_named_at_once_in_the_order_of_the_file():
    text = """\
command: [torchrun, --nnodes=3, fit.py]
nodes: 2
nodes: 2
timeLimit: 1m
gpusPerNode: many
recovery:
  rules:
    - {on: [preempted], action: restart}
    - {on: [preempted], action: hold}
extensions:
  - namespace: resilience
    grace: 2m
    spareNodes: -1
  - namespace: resilience
colour: red
"""
    places = [line.split()[4:6] for line in refusal(text).splitlines()]
    assert places == [
        ["1:", "/command/1"],
        ["3:", "/nodes"],
        ["4:", "/timeLimit"],
        ["5:", "/gpusPerNode"],
        ["8:", "/recovery/rules/0/budget"],
        ["9:", "/recovery/rules/1/on/0"],
        ["13:", "/extensions/0/spareNodes"],
        ["14:", "/extensions/1/namespace"],
        ["15:", "/colour:"],
    ]


def test_three_wrong_keys_get_three_lines():
    assert len(refusal("command: []\nnodes: -1\ntimeLimit: 9").splitlines()) == 3


def test_a_wrong_key_raises_no_false_alarm_about_another():
    assert len(refusal("command: [torchrun, --nnodes=2, a.py]\nnodes: '2'").splitlines()) == 1
    text = extension("resilience", "stopSignal: SIGUSR1, grace: 10") + "timeLimit: 1m"
    assert len(refusal(text).splitlines()) == 1


@pytest.mark.parametrize(
    "text",
    [
        SMALLEST + "env: {KEY: 31337}",
        SMALLEST + "env: {KEY: [x31337]}",
        SMALLEST + "env: KEY=x31337",
        SMALLEST + "env: [KEY=x31337]",
        SMALLEST + "env: {KEY=x31337}",
        SMALLEST + "env: {KEY:x31337}",
        SMALLEST + "env: {DISPATCH_KEY: x31337}",
        SMALLEST + "env: {KEY: x31337, KEY: x31337}",
        SMALLEST + "env: {KEY: *x31337}",
        SMALLEST + "env: {KEY: !x31337 }",
        SMALLEST + 'env: {KEY: "x31337}',
        SMALLEST + "env:\n  KEY: x31337: b",
        SMALLEST + "envs: {KEY: x31337}",
        SMALLEST + "checkpoint: s3://me:x31337@b/p",
        SMALLEST + "checkpoint: s3:/me:x31337@b/p",
        SMALLEST + "checkpoint: s3://b/p?token=x31337",
        extension("resilience", "notify: {urls: [x31337]}"),
        extension("resilience", "notify: {urls: x31337}"),
        extension("resilience", "notify: x31337"),
        extension("resilience", "notify: {slack://x31337}"),
    ],
)
def test_a_secret_is_never_echoed(text):
    assert "31337" not in refusal(text)


def test_a_message_cannot_carry_terminal_codes_or_run_long():
    message = refusal(SMALLEST + '"\\e[2J\\n' + "x" * 900 + '": 1')
    assert message.isprintable()
    assert len(message) < 400


def test_a_file_is_loaded_by_path(tmp_path: Path):
    path = tmp_path / "job.yaml"
    path.write_text(SMALLEST + "timeLimit: 90m")
    assert load_job(str(path), [], Settings()).file.time_limit == timedelta(minutes=90)


@pytest.mark.parametrize(("name", "reason"), [("gone", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read(tmp_path: Path, name, reason):
    path = tmp_path / name
    with pytest.raises(BadInputError, match=f"^job file {path}: cannot be read: {reason}"):
        load_job(str(path), [], Settings())


def test_an_endless_file_is_read_only_up_to_the_limit():
    with pytest.raises(BadInputError, match="limit of 1 MiB"):
        load_job("/dev/zero", [], Settings())


def test_a_dash_is_standard_input():
    code = (
        "from dunscaith.spec.load import load_job; from dunscaith.spec.settings import Settings;"
        "load_job('-', [], Settings())"
    )
    result = subprocess.run(
        [sys.executable, "-c", code],
        input=SMALLEST + "colour: red",
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert "job file -: line 3: /colour" in result.stderr
