"""summary.json is only a cache, whatever it holds."""

import json

import pytest

from dunscaith.records.format import FORMAT
from dunscaith.records.summary import encode_summary, read_summary, summarise
from tests import noise
from tests.records.making import RUNNING, SUCCESS, ago, lived

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def record(root):
    return lived(root, (0, 5, "non-zero-exit", "failed"), start=ago(1))


def read(record):
    return read_summary(str(record.paths.directory))


def test_one_that_is_not_whole_is_not_read(record):
    whole = json.loads(record.paths.summary.read_text())
    assert read(record) == summarise(record.job, record.state)
    strange = [json.dumps(each).encode() for each in (*noise.ODD, *noise.random_json(200, whole))]
    for data in (*noise.random_bytes(100), *noise.truncations(whole), *strange):
        record.paths.summary.write_bytes(data)
        assert read(record) is None, data


def test_one_of_a_later_format_is_not_read(record):
    record.paths.summary.write_bytes(encode_summary(read(record), FORMAT))
    record.paths.summary.write_bytes(encode_summary(read(record), FORMAT + 1))
    assert read(record) is None


@pytest.mark.parametrize("impostor", noise.IMPOSTORS)
def test_the_record_is_read_where_it_is_no_file(record, run, impostor):
    expected = run("list", "--json").stdout
    record.paths.summary.unlink()
    noise.IMPOSTORS[impostor](record.paths.summary)
    assert run("list", "--json").stdout == expected


@pytest.mark.parametrize("queued", [False, True], ids=["finished", "queued"])
def test_one_with_any_field_changed_stops_no_list(root, run, scheduler, queued):
    other = lived(root, SUCCESS, start=ago(2), name="other")
    record = lived(root, RUNNING if queued else (0, 5, "non-zero-exit", "failed"), start=ago(1))
    whole = json.loads(record.paths.summary.read_text())
    if queued:
        whole |= {"state": "pending", "run": ["slurm", "test", "1", record.state.attempt.token, 0]}
    found = {}
    for label, changed in noise.mutations(whole):
        record.paths.summary.write_text(json.dumps(changed))
        if read(record) and (label.startswith("run ") or not queued):
            try:
                answer = run("list", "--since", "9d", "--name", "*")
            except Exception as error:
                found[label] = repr(error)
            else:
                assert (answer.returncode, other.job.name in answer.stdout) == (0, True), label
                assert answer.stdout.count("succeeded") == 1, label
    assert found == {}
