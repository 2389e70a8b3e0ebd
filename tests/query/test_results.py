"""A sweep's results, as a table, as CSV and on the report's page."""

import csv
import io
import json
import os
import re

import pytest

from tests.commands import run_command
from tests.records.making import HOSTILE

FILES = {
    "0.10": b'{"loss": 10, "val": {"acc": 0.5}, "state": "mine"}',
    "0.2": '{"loss": 9.5, "note": "=1+1"}'.encode("utf-8-sig"),
    "-1e3": b'{"loss": NaN, "big": 1e999}',
    "=cmd()": json.dumps({"loss": -1, HOSTILE: HOSTILE}).encode(),
    "none": None,
    "cut": b'{"loss": ',
    "list": b"[1]",
    "huge": b'{"a": "' + b"x" * 70_000 + b'"}',
    "deep": b'{"a":' * 5000 + b"1" + b"}" * 5000,
    "nested": b'{"a":' * 20 + b"1" + b"}" * 20,
    "wide": json.dumps(dict.fromkeys(map(str, range(201)), 1)).encode(),
    "half": b'{"a": "\\ud800"}',
    "pipe": None,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Run a command beside a sweep named job, whose members have written result files."""
    home = tmp_path_factory.mktemp("home")
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)}

    def run(*argv):
        return run_command(argv, home, environment)

    for name, content in FILES.items():
        if content:
            (home / f"file{name}").write_bytes(content)
    line = 'if [ $0 = pipe ]; then mkfifo $1; else cp "file$0" $1; fi; true'
    command = ["sh", "-c", line.replace("$1", "$DISPATCH_RESULT_FILE"), "${x}"]
    extensions = [{"namespace": "sweep", "grid": {"x": [*FILES]}, "maxRunning": 3}]
    (home / "job.json").write_text(
        json.dumps({"command": command, "nodes": 1, "extensions": extensions})
    )
    assert run("submit", "job.json", "--adapter=local", "--wait").returncode == 0
    return run


def test_a_bad_file_spoils_only_its_own_row(run):
    rows = {row["params"]["x"]: row for row in json.loads(run("results", "job", "--json").stdout)}
    assert {row["state"] for row in rows.values()} == {"succeeded"}
    assert rows["0.2"]["result"] == {"loss": 9.5, "note": "=1+1"}
    assert rows["-1e3"]["result"] == {"loss": "NaN", "big": "1e999"}
    assert (rows["none"]["result"], rows["none"]["resultError"]) == (None, "")
    reasons = {"cut": "not JSON", "list": "JSON object", "huge": "64 KiB", "deep": "result file"}
    reasons |= {"nested": "16 levels", "wide": "200 keys", "half": "not JSON", "pipe": "not JSON"}
    for name, reason in reasons.items():
        assert rows[name]["result"] is None
        assert reason in rows[name]["resultError"]
    assert json.loads(run("status", "job", "--json").stdout)["jobs"] == [*rows.values()]


@pytest.mark.parametrize(
    ("key", "first"),
    [
        ("loss", [3, 1, 0, 2, 4]),
        ("-loss", [0, 1, 3, 2, 4]),
        ("x", [2, 0, 1, 3]),
        ("val.acc", [0, 1]),
    ],
)
def test_numbers_sort_before_text_and_that_before_nothing(run, key, first):
    rows = json.loads(run("results", "job", "--json", f"--sort={key}").stdout)
    assert [row["index"] for row in rows][: len(first)] == first


def test_an_unknown_key_to_sort_by(run):
    answer = run("results", "job", "--sort", "los")
    assert (answer.returncode, 'did you mean "loss"?' in answer.stderr) == (2, True)


def test_no_cell_is_a_formula_and_numbers_stay_numbers(run):
    rows = list(csv.DictReader(io.StringIO(run("results", "job", "--csv").stdout)))
    assert [row["x"] for row in rows[:4]] == ["0.10", "0.2", "-1e3", "'=cmd()"]
    assert (rows[1]["note"], rows[3]["loss"], rows[0]["val.acc"]) == ("'=1+1", "-1", "0.5")
    assert (rows[0]["state"], rows[0]["result.state"]) == ("succeeded", "mine")


def test_the_table_is_only_text(run):
    answer = run("results", "job")
    assert len(answer.stdout.splitlines()) == 1 + len(FILES)
    assert "\x1b" not in answer.stdout
    assert "member 5: the result file is not JSON" in answer.stderr


def test_the_page_has_the_table_and_a_plot_of_each_number(run):
    page = run("report", "--html", "-").stdout
    assert "<script" not in page
    assert re.findall("<title>(.*?) against x", page) == ["loss", "val.acc"]
    assert page.count("<circle") == 3 + 1
    assert f"<details>\n<summary><b>Sweep <bdi>job</bdi></b> {len(FILES)} succeeded" in page
    assert "<td>0.10<td>succeeded<td>none<td>10<td>0.5" in page


def test_a_sweep_is_one_line_of_a_list_and_a_member_can_be_named(run):
    [row] = json.loads(run("list", "--json").stdout)
    assert (row["name"], row["counts"]) == ("job", {"succeeded": len(FILES)})
    assert run("list").stdout.endswith(f"{len(FILES)} succeeded\n")
    member = json.loads(run("status", "job-1", "--json").stdout)
    assert (member["sweep"], member["index"], member["result"]["loss"]) == (row["id"], 1, 9.5)
    assert len(json.loads(run("report", "job-1", "--json").stdout)["jobs"]) == 1
    for argv in (["exec", "job", "true"], ["pull", "job"], ["pods", "job"]):
        assert "is a sweep" in run(*argv).stderr
    assert "goes with its sweep" in run("prune", "job-1").stderr
