"""Input that multiplies is refused by a stated limit, in a process with little memory."""

import json
import subprocess
import sys

import pytest

GRID = {"a": [*range(100)], "b": [*range(100)]}
NAMES = [f"A{number}" for number in range(15_000)]


def sweep(*arguments, grid=GRID, env=None, **launch):
    extensions = [{"namespace": "sweep", "grid": grid}, {"namespace": "launch", **launch}]
    command = ["fit", "${a}", "${b}", *arguments]
    keys = {"command": command, "nodes": 1, "env": env, "extensions": extensions}
    return json.dumps(keys)


CASES = {
    "a large argument": (sweep("x" * 100_000 + "${a}"), "64 MiB"),
    "a large value": (sweep("${c}", grid=GRID | {"c": ["x" * 100_000]}), "64 MiB"),
    "a value used often": (sweep("${a}" * 100_000, grid={"a": ["x" * 400_000], "b": [1]}), "1 MiB"),
    "many variables": (sweep(env=dict.fromkeys(NAMES, "")), "2,000,000 values"),
    "a large env file": (sweep(envFile="large.env"), "2,000,000 values"),
    "many axes": (sweep(grid=GRID | {name: [1] for name in NAMES}), "1,000 axes"),
    "quotes that double": (
        sweep(grid={"a": ["'" * 1000], "b": [1]}, setup="eval " * 14 + "fit ${a}"),
        "1 MiB",
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.timeout(120)
def test_it_is_refused_by_a_limit(tmp_path, environment, name):
    text, limit = CASES[name]
    (tmp_path / "input.json").write_text(text)
    (tmp_path / "large.env").write_text("".join(f"{each}=1\n" for each in NAMES))
    limited = ("/bin/sh", "-c", 'ulimit -v 600000; exec "$@"', "sh", sys.executable)
    argv = (*limited, "-m", "dunscaith", "check", "input.json")
    done = subprocess.run(argv, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, f"limit of {limit}" in done.stderr) == (2, True), done.stderr[-500:]
