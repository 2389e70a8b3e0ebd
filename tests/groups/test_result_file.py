"""`launch.resultFile`: the file that a program writes becomes its job's result."""

import json
import os

import pytest

import dunscaith
from dunscaith.errors import BadInputError
from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending
from dunscaith.records.events import Ended
from dunscaith.records.job import Containers, Mount
from dunscaith.records.result_file import copy_result_file, note_result_file, result_path

LONG = json.dumps({"best": 0.5, "state": {"step": 9, "history": [{"loss": 0.123456}] * 9000}})
# What the program writes, the result, and part of the message.
FILES = {
    "NaN and a BOM": ('{\r\n "a": NaN\r\n}'.encode("utf-8-sig"), {"a": "NaN"}, ""),
    "a short list": (b'{"a": [1, 2]}', {"a": [1, 2]}, ""),
    "a long list": (LONG.encode(), {"best": 0.5, "state": {"step": 9}}, "left out: state.history"),
    "a long text": (b'{"a": "%b"}' % (b"x" * 70_000), None, "even without its lists"),
    "huge": (b" " * (16 << 20) + b"{}", None, "16 MiB"),
    "JSON lines": (b'{"a": 1}\r\n{"a": 2}\r\n\r\n', {"a": 2}, ""),
    "half a line": (b'{"a": 1}\n{"a": ', None, "cut short"),
    "half a file": (b'{\n "a": 1,\n', None, "cut short"),
    "two writers": (b'{\n "a": 1\n}\n{"a": 2}', None, "not JSON"),
    "a list": (b"[1]", None, "JSON object"),
    "empty": (b"", None, "is empty"),
    "nothing": (None, None, "out.json was not written"),
}


def run(bench, job, write, state="succeeded"):
    """Do for one attempt what its supervisor does, with `write` as the program."""
    bench.start(job)
    record = bench.record(job)
    number = record.state.attempt.number
    record.make_directory(record.paths.attempt(number).directory)
    note_result_file(record, number)
    write()
    copy_result_file(record, state == "succeeded")
    ending = Ending(cause=None if state == "succeeded" else "non-zero-exit", detail="")
    record.commit(Ended(attempt=number, ending=ending, decision=Decision(state=state)))
    status = dunscaith.status(job)
    return status.result, status.result_error


@pytest.fixture
def job(bench):
    return bench.submit(launch={"resultFile": "out.json"})


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_result_or_the_reason(bench, job, name):
    content, expected, message = FILES[name]
    path = bench.home / "out.json"
    result, error = run(bench, job, lambda: content is None or path.write_bytes(content))
    assert (result, message in error, bool(error)) == (expected, True, bool(message))


@pytest.mark.parametrize("is_restored", [False, True])
def test_an_earlier_runs_file_is_no_result(bench, job, is_restored):
    def restore():
        path.write_text('{"a": 1}')
        os.utime(path, (1e9, 1e9))

    (path := bench.home / "out.json").write_text('{"a": 1}')
    result, error = run(bench, job, restore if is_restored else lambda: path.chmod(0o600))
    assert (result, "left from an earlier run" in error) == (None, True)


def test_a_failed_attempt_does_not_keep_the_keys_that_trainer_carried_over(bench, job):
    (path := bench.home / "out.json").write_text('{"eval_loss": 1, "train_loss": 1}')
    merged = '{"eval_loss": 1, "train_loss": 2.5}'
    assert run(bench, job, lambda: path.write_text(merged), "failed") == ({"train_loss": 2.5}, "")


def test_an_attempts_result_stands_until_a_later_one_writes_another(bench, job):
    path = bench.home / "out.json"
    run(bench, job, lambda: path.write_text('{"a": 1, "b": 1}'), "pending")
    bench.reconcile_related(job)
    own = bench.record(job).paths.attempt(2).result
    assert run(bench, job, lambda: own.write_text('{"b": 2}')) == ({"a": 1, "b": 2}, "")
    path.write_text('{"a": 3}')
    assert dunscaith.status(job).result == {"a": 1, "b": 2}
    dunscaith.resubmit(job)
    assert dunscaith.status(job).result is None


def test_members_do_not_share_a_file(bench):
    with pytest.raises(BadInputError, match=r"would share the result file .*put \$\{x\} in it"):
        bench.submit("ab", launch={"resultFile": "out.json"})
    (code := bench.home / "code").mkdir()
    assert bench.submit("ab", launch={"resultFile": "out.json", "snapshot": True}, workDir=code)


def test_a_path_in_an_image_is_read_where_it_is_mounted(bench):
    def on_host(given):
        record = bench.record(bench.submit(launch={"resultFile": given}))
        job = record.job.model_copy(update={"containers": containers})
        return str(result_path(job, record.paths)).replace(str(record.paths.directory), "RECORD")

    mounts = (Mount(source="/scratch", target="/data"),)
    containers = Containers(runtime="", program="", gpu_flag="", mounts=mounts, outputs="/data/out")
    assert on_host("/data/out/a.json") == "RECORD/outputs/a.json"
    assert on_host("/data/outer/a.json") == "/scratch/outer/a.json"
    assert on_host("a.json") == f"{bench.home}/a.json"
