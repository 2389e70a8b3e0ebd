"""What the Python API takes for a job, with the local adapter."""

import itertools
import json
import re

import pytest

import dunscaith
from dunscaith.errors import BadInputError

KEYS = {"command": ["true"], "nodes": 1}


@pytest.fixture(autouse=True)
def own_root(tmp_path, root, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("DUNSCAITH_ROOT", str(root))
    monkeypatch.chdir(tmp_path)


def test_a_file_or_a_mapping_is_submitted_and_a_status_names_its_job(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(KEYS))
    first = dunscaith.submit("job.yaml", adapter="local")
    second = dunscaith.submit(tmp_path / "job.yaml", adapter="local", after=first)
    sleeper = KEYS | {"command": ["sleep", "600"]}
    last = dunscaith.submit(sleeper, adapter="local", after_any=[first, second.id])
    try:
        assert dunscaith.hold(last).id == last.id
        assert [dunscaith.wait(each).state for each in (first, second)] == ["succeeded"] * 2
        assert dunscaith.update(last, env={"A": "b"}).id == dunscaith.release(last).id == last.id
    finally:
        dunscaith.cancel(last)
    assert dunscaith.wait(last).state == dunscaith.status(last).state == "cancelled"
    with pytest.raises(BadInputError, match="resubmit runs it again"):
        dunscaith.submit(first)


def test_a_member_names_its_job():
    job = dunscaith.load(KEYS, args=["${x}"], sweep={"x": [1]})
    [member] = dunscaith.results(dunscaith.wait(dunscaith.submit(job, adapter="local")))
    assert dunscaith.status(member).id == member.id


def test_a_value_reaches_the_program_as_text_and_so_it_does_after_a_change(tmp_path):
    values = ["a;touch x", "it's"]
    launch = {"namespace": "launch", "setup": "export SEEN=${v}"}
    script = 'printf "%s\\n" "$SEEN" ${v} >>seen$DISPATCH_SWEEP_INDEX'
    keys = KEYS | {"command": ["bash", "-c", script], "extensions": [launch]}
    sweep = dunscaith.submit(dunscaith.load(keys, sweep={"v": values}), adapter="local")
    dunscaith.resubmit(dunscaith.wait(sweep), set={"command.2": f"{script} '<${{v}}>'"})
    assert dunscaith.wait(sweep).state == "succeeded"
    for index, value in enumerate(values):
        assert (tmp_path / f"seen{index}").read_text().splitlines() == [value] * 4 + [f"<{value}>"]


def test_the_prompt_shows_the_api_and_short_values():
    assert {"Executor", "future", "logs", "submit", "errors"} <= set(dir(dunscaith))
    assert all(getattr(dunscaith, name) for name in dir(dunscaith))
    job = dunscaith.load(KEYS | {"env": {"A": "hidden"}}, args=["${x}"], sweep={"x": [1]})
    assert repr(job) == "Job(name='job', command=['true', '1'], nodes=1, members=1)"
    sweep = dunscaith.wait(dunscaith.submit(job, adapter="local"))
    assert repr(sweep).startswith(f"SweepStatus(id='{sweep.id}', name='job', state='succeeded', ")
    member = dunscaith.status(sweep.jobs[0])
    assert repr(member) == f"JobStatus(id='{member.id}', name='job-0', state='succeeded')"
    assert len(repr(member.attempts)) < 120


def test_logs_are_text_and_name_their_source_if_there_are_several():
    script = 'echo first; echo -n "${x} $RANK.$DISPATCH_ATTEMPT"'
    keys = KEYS | {"name": "say", "command": ["bash", "-c", script], "procsPerNode": "${x}"}
    sweep = dunscaith.submit(dunscaith.load(keys, sweep={"x": [1, 2]}), adapter="local")
    one, two = dunscaith.results(dunscaith.wait(sweep))
    assert dunscaith.logs(two, rank=1) == "first\n2 1.1\n"
    assert re.sub(r"\S+ rank", "rank", dunscaith.logs(sweep, tail=1)).splitlines() == [
        "[say-0] 1 0.1",
        "[say-1 rank 0] 2 0.1",
        "[say-1 rank 1] 2 1.1",
    ]
    dunscaith.resubmit(one)
    dunscaith.wait(sweep)
    assert [dunscaith.logs(one, attempt=at, tail=1) for at in (1, None)] == ["1 0.1\n", "1 0.2\n"]
    for said, choice in {"are 1 to 2": {"attempt": 3}, "no log of that": {"rank": 5}}.items():
        with pytest.raises(BadInputError, match=said):
            dunscaith.logs(one, **choice)


WRONG = {
    "a file's path, or a mapping with its keys, not list": lambda: dunscaith.submit(["true"]),
    "not NoneType": lambda: dunscaith.submit(None),
    "not int": lambda: dunscaith.load(0),
    "absent.yaml: cannot be read": lambda: dunscaith.submit("absent.yaml"),
    "that submit returned, not Job": lambda: dunscaith.wait(dunscaith.load(KEYS)),
    "that submit returned, not list": lambda: dunscaith.cancel(["a"]),
    "that submit returned, not float": lambda: dunscaith.submit(KEYS, after=1.5),
    'no job "41"': lambda: dunscaith.status(41),
    "timeout takes": lambda: dunscaith.wait("a", timeout="1h"),
    "root takes": lambda: dunscaith.status("a", root=1),
    "set takes": lambda: dunscaith.update("a", set="nodes=2"),
    "sweep takes": lambda: dunscaith.load(KEYS, sweep=[1]),
    "limit of 50,000 items": lambda: dunscaith.load(KEYS, sweep={"x": itertools.count()}),
}


@pytest.mark.parametrize("said", WRONG)
def test_a_wrong_argument_is_named(said):
    with pytest.raises(BadInputError, match=said):
        WRONG[said]()
