"""A refusal that knows what was meant prints lines which mend the file."""

import json

import pytest

from dunscaith.spec.reading.mistakes import PASTE
from tests.spec.reading import SMALLEST, read, refusal

SLURM = "extensions:\n  - namespace: slurm\n"
# What stays of the file, what is wrong in it, and the lines to paste.
CASES = {
    "a key of an extension": (SMALLEST, "partition: gpu\n", f"{SLURM}    partition: gpu\n"),
    "beside others of it": (
        SMALLEST,
        "memory: 4G\nextensions: [{namespace: slurm, qos: long}]\n",
        f"{SLURM}    qos: long\n    memory: 4G\n",
    ),
    "an extension as a key": (SMALLEST, "slurm: {qos: '7'}\n", f'{SLURM}    qos: "7"\n'),
    "extensions as a mapping": (
        SMALLEST,
        "extensions:\n  slurm:\n    partition: gpu\n",
        f"{SLURM}    partition: gpu\n",
    ),
    "a key of the top level": (
        SMALLEST,
        f"{SLURM}    timeLimit: 1h\n",
        f"{SLURM}timeLimit: 1h\n",
    ),
    "rules": (
        SMALLEST,
        "rules: [{on: [held], action: escalate}]\n",
        "recovery:\n  rules:\n    - on: [held]\n      action: escalate\n",
    ),
    "one cause": (
        SMALLEST,
        "recovery: {rules: [{action: escalate, on: held}]}\n",
        "recovery:\n  rules:\n    - action: escalate\n      on: [held]\n",
    ),
    "a command": (
        "nodes: 1\n",
        "command: python fit.py --lr 1e-4 'a, b'\n",
        'command: [python, fit.py, --lr, "1e-4", "a, b"]\n',
    ),
    "a shell's line": (
        "nodes: 1\n",
        "command: A=1 python fit.py | tee log\n",
        'command: [bash, -c, "A=1 python fit.py | tee log"]\n',
    ),
}


def pasted(text, name="job.yaml"):
    return refusal(text, name, with_paste=True).partition(f"{PASTE}\n")[2]


@pytest.mark.parametrize(("kept", "wrong", "right"), CASES.values(), ids=CASES)
def test_the_lines_mend_the_file(kept, wrong, right):
    assert pasted(kept + wrong) + "\n" == right
    read(kept + right)


def test_a_json_file_gets_json():
    lines = pasted('{"command": ["a"], "nodes": 1, "partition": "gpu"}', "job.json")
    assert json.loads(f"{{{lines}}}") == {
        "extensions": [{"namespace": "slurm", "partition": "gpu"}]
    }


@pytest.mark.parametrize(
    "wrong",
    [
        "secrets: {TOKEN: hunter2}",
        "notify: {urls: ['tgram://hunter2']}",
        "qos: a\nextensions: [{namespace: launch, secrets: {TOKEN: hunter2}}]",
        "setup: ['git clone https://me:hunter2@host/repo']",
        "qos: a\nextensions: [{namespace: launch, setup: export TOKEN=hunter2}]",
        "qos: a\nextensions: [{namespace: launch, secret: {TOKEN: hunter2}}]",
        "extensions: {launch: {secret: {TOKEN: hunter2}}}",
        "launch: {secret: {TOKEN: hunter2}}",
    ],
)
def test_no_secret_is_printed(wrong):
    assert "hunter2" not in refusal(SMALLEST + wrong, with_paste=True)


@pytest.mark.parametrize(
    "text",
    [
        SMALLEST + "extensions: {slurm: {qos: a}, resiliance: {stallAfter: 1h}}",
        SMALLEST + "extensions: {slurm: {qos: a}, resilience: 5}",
        SMALLEST + "stallAfter: 1h\nextensions: [{namespace: resilience, stallAfter: 2h}]",
        SMALLEST + "rules: [{on: [held], action: hold}]\nrecovery: {rules: [{on: [unknown]}]}",
        "nodes: 1\ncommand: fit --a \\\n  --b",
    ],
)
def test_no_lines_are_given_that_would_lose_or_change_a_value(text):
    assert pasted(text) == ""


def test_a_sweeps_command_keeps_its_placeholders():
    text = "nodes: 1\ncommand: fit --lr ${x}\nextensions: [{namespace: sweep, grid: {x: [1, 2]}}]"
    assert pasted(text) == 'command: [fit, --lr, "${x}"]'


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (SMALLEST + "time: 1h", "write timeLimit"),
        (SMALLEST + "gpus: 1", "write gpusPerNode"),
        ("nodes: 1\ncommand: [python fit.py --lr 3]", "put a comma after the program"),
    ],
)
def test_a_habit_from_sbatch_gets_its_remedy(text, remedy):
    assert remedy in refusal(text)


def test_a_flag_is_given_its_whole_path(bench):
    (bench.home / "job.yaml").write_text(SMALLEST)
    said = bench.command("submit", "job.yaml", "--set", "partition=gpu").stderr
    assert "write --set extensions.slurm.partition=VALUE" in said
