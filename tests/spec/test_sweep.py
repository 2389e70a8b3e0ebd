"""A sweep's members, from a file, from flags and from Python's values."""

import json
from datetime import timedelta
from pathlib import Path

import pytest

import dunscaith
from dunscaith.errors import BadInputError
from dunscaith.spec.load import read_job
from dunscaith.spec.reading.layers import arguments, axis
from dunscaith.spec.settings import Settings
from tests.spec.reading import SLURM, read, refusal

COMMAND = 'command: [fit, "--lr=${lr}", "${seed}"]\nnodes: 1\n'


def sweep(keys, top=COMMAND):
    return f"{top}extensions:\n  - {{namespace: sweep, {keys}}}\n"


def commands(job):
    return [" ".join(member.job.file.command) for member in job.sweep.members]


def with_flags(text, *overrides):
    return read_job(text.encode(), "job.yaml", [SLURM], Settings(), overrides)


def test_the_last_axis_changes_fastest_and_values_stay_as_typed():
    job = read(sweep("grid: {lr: [1e-4, 0.10], seed: [007, true, null]}"))
    assert commands(job) == [
        f"fit --lr={lr} {seed}" for lr in ("1e-4", "0.10") for seed in ("007", "true", "null")
    ]
    assert job.sweep.members[3].params == {"lr": "0.10", "seed": "007"}
    assert (job.name, job.sweep.members[3].job.name) == ("job", "job-3")
    assert (job.sweep.max_running, job.sweep.max_failed) == (16, None)


def test_json_keeps_its_numbers_as_typed():
    extension = '{"namespace": "sweep", "grid": {"x": [0.10, 1E3]}}'
    text = '{"command": ["${x}"], "nodes": 1, "extensions": [' + extension + "]}"
    assert commands(read(text, "job.json")) == ["0.10", "1E3"]


def test_only_the_sweeps_own_names_are_replaced_and_only_once():
    top = 'command: [sh, -c, "${HOME} $a ${a} ${b} ${a:-x}"]\nnodes: 1\nenv: {a: "${a}"}\n'
    job = read(sweep('points: [{a: "${b}", b: \'\\1 "x"\'}]', top))
    assert commands(job) == ["""sh -c ${HOME} $a '${b}' '\\1 "x"' ${a:-x}"""]
    assert job.file.env == {"a": "${b}"}


def test_a_placeholder_can_stand_for_a_count_and_any_string():
    top = "name: n${n}\ncommand: [torchrun, a.py]\nnodes: ${n}\nworkDir: ${n}\ntimeLimit: ${n}h\n"
    job = read(sweep("grid: {n: [1, 4]}", top))
    last = job.sweep.members[1].job
    assert (last.file.nodes, last.file.work_dir, last.file.time_limit) == (
        4,
        "4",
        timedelta(hours=4),
    )
    assert ("--nnodes=4" in last.plan.command, last.name, job.name) == (True, "n4", "nn")


def test_each_point_is_run_with_the_whole_grid():
    job = read(sweep("points: [{lr: a}, {lr: b}], grid: {seed: [1, 2]}"))
    assert commands(job) == ["fit --lr=a 1", "fit --lr=a 2", "fit --lr=b 1", "fit --lr=b 2"]


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        (COMMAND, ["lr=1,2", "seed=0.50"], ["1 0.50", "2 0.50"]),
        (sweep("grid: {lr: [9], seed: [3]}"), ["lr=1, 2"], ["1 3", "2 3"]),
        (sweep("grid: {lr: [9]}"), ['seed="a,b",c=d'], ["9 a,b", "9 c=d"]),
        (sweep("points: [{lr: 1, seed: 3}, {lr: 2, seed: 3}]"), ["lr=7"], ["7 3"]),
    ],
)
def test_a_flag_adds_or_replaces_an_axis(text, flags, expected):
    job = with_flags(text, *map(axis, flags))
    assert commands(job) == [f"fit --lr={each}" for each in expected]


@pytest.mark.parametrize("text", ["lr", "lr=", "=1", "lr=1,,2", "lr=1,", 'lr="1'])
def test_a_bad_flag(text):
    with pytest.raises(BadInputError, match="--sweep takes"):
        axis(text)


def test_arguments_join_the_command_and_may_use_an_axis():
    job = with_flags(
        "command: [fit]\nnodes: 1\n", axis("x=1"), *arguments(["-x", "${x}", "", "0.10"])
    )
    assert job.file.command == ("fit", "-x", "1", "", "0.10")


GRID = "grid: {lr: [1, 2], seed: [1, 2]}"
LAUNCH = "  - {namespace: launch, "
ONE = "command: [a]\nnodes: 1\n"
MISTAKES = {
    "line 4: /extensions/0/grid/depth is a list; nothing uses": sweep(
        "grid: {lr: [1], seed: [1], depth: [1]}"
    ),
    "write ${depth} where its value belongs": sweep("points: [{lr: 1, seed: 1, depth: 1}]"),
    'nothing uses this axis; did you mean "LR"?': sweep("grid: {lr: [1]}", ONE + "name: ${LR}\n"),
    "a shell reads $lr, which the sweep does not fill in": sweep(GRID) + LAUNCH + "setup: cd $lr}",
    "a shell reads $n,": sweep("grid: {n: [1]}", "command: [a, 'n=${n}']\nnodes: 1\n")
    + LAUNCH
    + "setup: cd $n}",
    "put `seed: ${seed}` under env": sweep(GRID) + LAUNCH + "setup: 'seed=${seed:-1}'}",
    "members 0 and 1 would share the checkpoint /a/1; put ${seed}": sweep(
        GRID, COMMAND + "checkpoint: /a/${lr}\n"
    ),
    "would share the checkpoint /a/1;": sweep(GRID, COMMAND + "checkpoint: /a/${lr}/${seed}/..\n"),
    "would share the checkpoint s3": sweep(GRID, COMMAND + "checkpoint: s3://a/b\n"),
    "item 0 is the same": sweep("grid: {lr: [1, 1], seed: [1]}"),
    "give it at least one item": sweep("grid: {lr: [], seed: [1]}"),
    "write a list": sweep("grid: {lr: 1, seed: [1]}"),
    "write one string": sweep("grid: {lr: [[1]], seed: [1]}"),
    "give every point a value for the same names": sweep("points: [{lr: 1, seed: 1}, {lr: 2}]"),
    "the points have it too": sweep("points: [{lr: 1, seed: 1}], grid: {lr: [2]}"),
    "give it a grid or points": sweep("maxRunning: 2"),
    "maxRunning is 0": sweep(f"{GRID}, maxRunning: 0"),
    'did you mean "maxRunning"?': sweep(f"{GRID}, maxRuning: 1"),
    "member 1 (n=0): line 2: ${n}: /nodes is 0": sweep(
        "grid: {n: [1, 0]}", "command: [a]\nnodes: ${n}\n"
    ),
    "has secrets of its own": sweep("grid: {t: [a, b]}", ONE) + LAUNCH + 'secrets: {T: "${t}"}}',
    "one snapshot": sweep("grid: {d: [a, b]}", ONE + "workDir: ${d}\n")
    + LAUNCH
    + "snapshot: true}",
    "debug would keep": sweep(GRID) + LAUNCH + "debug: true}",
    "limit of 10,000 members": sweep(f"grid: {{lr: {[*range(101)]}, seed: {[*range(100)]}}}"),
    "limit of 10,000": sweep(f"grid: {json.dumps({f'a{n}': [*range(100)] for n in range(50)})}"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake(message):
    assert message in refusal(MISTAKES[message])


@pytest.mark.parametrize(
    ("env", "setup"), [("env: {lr: '${lr}'}\n", "cd $lr"), ("", 'lr="${lr}"; cd $lr $lrs')]
)
def test_a_shell_may_read_an_axis_that_it_is_handed(env, setup):
    assert len(commands(read(f"{sweep(GRID, COMMAND + env)}{LAUNCH}setup: '{setup}'}}"))) == 4


@pytest.mark.parametrize(
    ("command", "is_passed_on"),
    [
        (["bash", "-c", "fit"], False),
        (["/bin/sh", "-o", "pipefail", "-euc", "fit | tee", "sh"], False),
        (["bash", "-lc", 'fit "$@"'], False),
        (["bash", "-c", 'fit "$@"', "bash"], True),
        (["bash", "-c", "fit $0"], True),
        (["bash", "fit.sh", "-c", "a"], True),
        (["python", "-c", "fit()"], True),
    ],
)
def test_arguments_that_a_shell_would_drop_are_refused(command, is_passed_on):
    text = json.dumps({"command": command, "nodes": 1})
    if is_passed_on:
        assert with_flags(text, *arguments(["-v"])).file.command == (*command, "-v")
    else:
        with pytest.raises(BadInputError, match="for the shell to pass it on"):
            with_flags(text, *arguments(["-v"]))


def test_the_largest_sweep():
    job = read(sweep(f"grid: {{lr: {[*range(100)]}, seed: {[*range(100)]}}}"))
    assert commands(job)[9_999:] == ["fit --lr=99 99"]


def test_a_mapping_makes_the_same_job_as_a_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    keys = {"command": ("fit", Path("a"), "${lr}"), "nodes": 1, "timeLimit": timedelta(hours=2)}
    job = dunscaith.load(keys, sweep={"lr": (0.5, 1e-5)}, set={"env.A": "b"}, args=["-v", 2])
    assert commands(job) == ["fit a 0.5 -v 2", "fit a 1e-05 -v 2"]
    assert (job.file.time_limit, job.file.env) == (timedelta(hours=2), {"A": "b"})
    with pytest.raises(BadInputError, match='unknown object member name "node"'):
        dunscaith.load({"command": ["fit"], "node": 1})
    with pytest.raises(BadInputError, match="cannot hold a object"):
        dunscaith.load({"command": [object()], "nodes": 1})
