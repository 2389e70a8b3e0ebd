"""Where srun's command starts, and what a script's events make of its failures."""

import json
import os

import pytest

from dunscaith.node.batch.outcome import FAILURE_PREFIX, Outcome
from dunscaith.node.batch.relay import command_position
from dunscaith.node.batch.ssh import LOGIN_SHELL, MARK, with_mark
from dunscaith.node.batch.tee import Tee
from dunscaith_slurm.batch.syntax import SRUN


@pytest.mark.parametrize(
    ("options", "is_known"),
    [
        *((each, True) for each in ("", "-n 2", "-ln2", "-lun 2", "-K", "-K1", "-N1 --")),
        *((each, True) for each in ("--jobid 3", "--cpu-bind=none", "--unbuf", "--exclusive")),
        *((each, False) for each in ("--pty", "--container-image x", "-Z", "-")),
        *((each, False) for each in ("--n 2", "--multi-prog", "-n1 a : -n1")),
    ],
)
def test_a_step_is_wrapped_only_where_its_command_is_certain(options, is_known):
    arguments = [*options.split(), "python", "-n", "3"]
    expected = len(options.split()) if is_known else None
    assert command_position(arguments, SRUN.spellings()) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    {
        "n1 ls -l": "n1 MARK ls -l",
        "-p 22 me@n1.site -tt ls": "-p 22 me@n1.site -tt MARK ls",
        "-2 -a -x -l me n1-ib0 ls": "-2 -a -x -l me n1-ib0 MARK ls",
        "n1ib ls": "n1ib MARK ls",
        "localhost": "localhost MARK SHELL",
        **{each: each for each in ("n10 ls", "login ls", "-N -L 1:a:2 n1", "n1 -s sftp", "-V", "")},
    }.items(),
)
def test_ssh_gets_the_mark_only_for_a_command_on_the_jobs_nodes(line, expected):
    words = {"MARK": f"export {MARK}=a;", "SHELL": LOGIN_SHELL}
    assert with_mark(line.split(), ["n1", "n2"], "a") == [words.get(w, w) for w in expected.split()]


def test_an_error_is_kept_after_the_output_that_came_before_it(tmp_path):
    kept, (out, out_end), (err, err_end) = [], os.pipe(), os.pipe()
    with open(tmp_path / "copy", "w") as copy:
        output = Tee(out, copy.fileno(), kept.append)
        errors = Tee(err, copy.fileno(), kept.append, after=output)
        for _ in range(200):
            os.write(out_end, b"step ")
            os.write(err_end, b"error ")
            errors.drain()
    os.close(out_end), os.close(err_end)
    assert b"".join(kept) == b"step error " * 200


def outcome_of(*events):
    outcome = Outcome()
    for event in events:
        outcome.read(event)
    return outcome


FAILED = ("runs srun a", "step 1 A", "failed", "unhandled 3 srun a | tee log")


@pytest.mark.parametrize(
    ("later", "codes"),
    [
        ((), [3]),
        (("runs srun a", "step 2 A"), []),
        (("runs srun a", "step 2 B"), [3]),
        (("runs srun b", "step 2 A"), [3]),
        (("calls train", "runs srun a", "step 2 A"), []),
        (("writes", "runs srun a", "step 2 A"), [3]),
        (("runs python configure.py", "runs srun a", "step 2 A"), [3]),
        (("runs srun a", "step 2 A", "failed", "unhandled 4 srun a"), [4]),
    ],
)
def test_only_the_same_work_makes_a_failure_good(later, codes):
    assert [each.code for each in outcome_of(*FAILED, *later).unhandled] == codes


def test_a_failure_in_the_background_is_not_made_good_by_another_line():
    events = ("runs srun a", "step 1 A", "runs srun b", "step 2 B", "unhandled 3 srun a")
    assert len(outcome_of(*events, "runs srun b", "step 3 B").unhandled) == 1


def test_the_rank_to_blame_failed_first_and_not_for_a_peer(tmp_path):
    for step, rank, time, follows in (("1", 0, 1, False), ("2", 1, 2, True), ("2", 2, 3, False)):
        found = {"step": step, "time": time, "failure": {"rank": rank, "followsPeer": follows}}
        (tmp_path / f"{FAILURE_PREFIX}{step}.{rank}.json").write_text(json.dumps(found))
    events = ("runs srun a", "step 1 A", "runs srun b", "step 2 B", "failed")
    assert outcome_of(*events).first_failure(tmp_path, False)["failure"]["rank"] == 2
    own = outcome_of(*events, "runs python c", "failed")
    assert own.first_failure(tmp_path, False) is None
