"""Nothing in an attempt's directory or a job's name breaks a command or makes a false success."""

import json
import os
import shutil
from datetime import UTC, datetime, timedelta
from random import Random
from urllib.parse import urlencode

import pytest

from dunscaith.adapter import Phase
from dunscaith.engine import advance
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import InternalError
from dunscaith.policy.evidence import Findings, SupervisorReport, TaskReport
from dunscaith.records import record as records
from dunscaith.records.root import Root
from tests import noise
from tests.records.making import RUNNING, ago, lived

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("no_fsync")]
phases = pytest.mark.parametrize("phase", [Phase.RUNNING, Phase.ENDED], ids=["running", "ended"])

AT = f"{ago(0.5):%FT%TZ}"
FAILURE = {"node": "n2", "rank": 1, "exitCode": 3, "at": AT, "log": "n2.task-1.log"}
CLEAN = {"task": 0, "node": "n1", "outcome": "exited-zero", "failure": None, "signalledAt": None}
FAILED = CLEAN | {"task": 1, "node": "n2", "outcome": "failed", "failure": FAILURE}
# What would make the attempt a success, if it were taken for the second task's report.
FALSE = CLEAN | {"task": 1, "node": "n2"}
SIGN = {"cause": "preempted", "detail": "preempted", "at": AT, "node": "n2"}
INTERIM = {"lost": [], "stalled": False, "warnedAt": AT, "signs": [SIGN], "unready": []}
SUPERVISOR = {"at": AT, "tasks": [FAILED], "tasksDead": True, "warnedAt": None, "lost": []}
NOTE = {"attempt": 1, "cause": "non-zero-exit", "node": "n2", "rank": 1, "code": 3, "at": AT}
NOT_UTF_8 = os.fsdecode(b"\xff\xfe")
STRAYS = (
    *("ends/task-1.json~", "ends/task-1.json.bak", "ends/.task-1.json.swp", "ends/task-01.json"),
    *("ends/task--1.json", "ends/task-2.json", f"ends/task-{'9' * 200}.json", "ends/task-.json"),
    *("ends/task-\u0661.json", "ends/task-1.json\n", "ends/supervisor.json~", f"ends/{NOT_UTF_8}"),
    *("logs/n1.task-0.log~", "logs/n9.task-7.log", f"logs/n1.rank-{'9' * 200}.log", "done~"),
    *(
        f"logs/{NOT_UTF_8}.task-0.log",
        "logs/a@b@c.task-1.log",
        "logs/\x1b[2J.rank-0.log",
        NOT_UTF_8,
    ),
)
OWN = (
    *("ends/task-0.json", "ends/task-1.json", "ends/supervisor.json", "ends/interim.json", "ends"),
    *("logs/n2.task-1.log", "logs", "batch.log", "step.log", "endpoint", "done", "."),
)


def write(record, name, document):
    (record.paths.attempt(1).directory / name).write_text(json.dumps(document))


@pytest.fixture
def crashed(root, scheduler):
    """Makes a job whose first task has exited 0, and whose second has failed."""

    def crashed(phase, reports=(CLEAN, FAILED), note=""):
        record = lived(root, RUNNING, start=ago(1), nodes=2)
        paths = record.paths.attempt(1)
        for directory in (paths.ends, paths.logs):
            directory.mkdir(parents=True)
        for report in reports:
            write(record, f"ends/task-{report['task']}.json", report)
        (paths.logs / "n2.task-1.log").write_text("the loss is not a number\n")
        scheduler.show(record, phase, note=note)
        return record

    return crashed


@pytest.fixture
def troubles(root, run, scheduler):
    """Puts the root's one job through the queries and two passes, and then removes it.

    It returns all that went wrong. The second pass comes after every wait for late evidence.
    """

    def ask(*argv):
        try:
            answer = run(*argv)
        except Exception as error:
            return [f"{argv[0]} raised {error!r}"]
        failed = answer.returncode or "a fault in dunscaith" in answer.stdout + answer.stderr
        return [f"{argv[0]} said {answer.stderr or answer.stdout}"] if failed else []

    def troubles(record):
        found = ask("list", "--json")
        for delay in (timedelta(), timedelta(hours=1)):
            acting = Root(root, "test").open_to_act()
            acting.now = lambda delay=delay: datetime.now(UTC) + delay
            [result] = reconcile(Host(acting), [acting.record(record.id)])
            found += [f"the pass met {result.error!r}"] if result.error else []
            if result.record.state.finished:
                break
        for argv in (("status", record.id), ("list",), ("logs", record.id), ("report",)):
            found += ask(*argv)
        found += ["it succeeded"] * (record.refresh().state == "succeeded")
        shutil.rmtree(root)
        scheduler.runs.clear()
        return found

    return troubles


def test_the_reports_that_the_other_tests_hide_would_be_a_success(crashed, troubles):
    assert troubles(crashed(Phase.ENDED, (CLEAN, FALSE))) == ["it succeeded"]


@phases
@pytest.mark.parametrize("seed", range(8))
def test_strays_are_passed_over(crashed, troubles, phase, seed):
    random, record = Random(seed), crashed(phase, [CLEAN, FAILED][: 1 + seed % 2])
    for name in STRAYS:
        if random.random() < 0.5:
            write(record, name, FALSE | {"task": random.choice([1, 1, 2, -1])})
        else:
            random.choice([*noise.IMPOSTORS.values()])(record.paths.attempt(1).directory / name)
    assert troubles(record) == []
    ended = ("failed", "non-zero-exit" if seed % 2 else "unknown")
    expected = ended if phase is Phase.ENDED else ("running", None)
    assert (record.state.state, record.state.cause) == expected


@phases
@pytest.mark.parametrize("name", OWN)
def test_anything_may_lie_in_the_place_of_an_attempts_own_file(crashed, troubles, phase, name):
    found = {}
    # A run that goes on reads a part of what one that has ended does.
    for impostor in noise.IMPOSTORS if phase is Phase.ENDED else ("a FIFO", "a looping link"):
        record = crashed(phase)
        path = record.paths.attempt(1).directory / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        noise.IMPOSTORS[impostor](path)
        found[impostor] = troubles(record)
        assert record.state.finished or phase is Phase.RUNNING or found[impostor], impostor
    assert {impostor: each for impostor, each in found.items() if each} == {}


@pytest.mark.parametrize("name", ["task-1.json", "supervisor.json"])
def test_a_report_of_success_that_is_cut_short_says_nothing(crashed, troubles, name):
    whole = FALSE if name == "task-1.json" else SUPERVISOR | {"tasks": [CLEAN, FALSE]}
    for data in noise.truncations(whole, step=40):
        record = crashed(Phase.ENDED, [CLEAN])
        (record.paths.attempt(1).ends / name).write_bytes(data)
        assert (troubles(record), record.state.state) == ([], "failed"), data


@pytest.mark.parametrize("task", [-1, 0, 2, 10**30])
def test_another_tasks_success_is_not_this_ones(crashed, troubles, task):
    record = crashed(Phase.ENDED, [CLEAN])
    write(record, "ends/task-1.json", FALSE | {"task": task})
    write(record, "ends/supervisor.json", SUPERVISOR | {"tasks": [FALSE | {"task": task}]})
    assert (troubles(record), record.state.state) == ([], "failed")


def is_date(label):
    return label.partition(" is ")[0].lower().endswith("at")


def is_read(kind, document):
    try:
        return bool(kind.model_validate_json(json.dumps(document)))
    except ValueError:
        return False


@phases
@pytest.mark.parametrize(
    ("name", "kind", "document"),
    [
        ("task-1.json", TaskReport, FAILED | {"orphaned": True}),
        ("supervisor.json", SupervisorReport, SUPERVISOR),
        ("interim.json", Findings, INTERIM),
    ],
    ids=["a task's", "the supervisor's", "the interim one"],
)
def test_a_report_may_have_any_field_changed(crashed, troubles, phase, name, kind, document):
    """Those that do not parse are all alike, and of a run that goes on only the dates are used."""
    changed = [each for each in noise.mutations(document, noise.DATES) if is_date(each[0])]
    if phase is Phase.ENDED:
        others = noise.mutations(document, (None, -1, 10**400, "a\0b", "x" * 5000))
        changed += [each for each in others if is_read(kind, each[1])]
    found = {}
    for label, each in changed:
        record = crashed(phase, (CLEAN, FAILED | {"orphaned": True}))
        write(record, f"ends/{name}", each)
        found[label] = troubles(record)
    assert {label: each for label, each in found.items() if each} == {}


@pytest.mark.parametrize("name", ["supervisor.json", "interim.json"])
def test_a_role_that_the_job_lacks_cannot_have_finished_it(crashed, troubles, name):
    record = crashed(Phase.ENDED, ())
    write(record, f"ends/{name}", {"at": AT, "finisher": "word"})
    assert troubles(record) == []


def test_a_job_may_have_any_note_in_its_name(crashed, troubles):
    whole = urlencode(NOTE, safe=":")
    values = {"at": noise.DATES, "node": ("", "a\0b"), "cause": ("", "word", "none")}
    values |= dict.fromkeys(("attempt", "rank", "code"), (-1, 10**100, "nan"))
    notes = [urlencode(NOTE | {key: value}) for key in values for value in values[key]]
    notes += [whole[:length] for length in range(1, len(whole), 8)]
    notes += noise.random_text(10, ("attempt=1", "&", "=", "%ff", "%", "succeeded", "clean=1"))
    found = {note: troubles(crashed(Phase.ENDED, (), note)) for note in notes}
    assert {note: each for note, each in found.items() if each} == {}


@pytest.mark.parametrize(
    ("note", "state", "cause"),
    [
        (NOTE, "failed", "non-zero-exit"),
        ({"attempt": 1, "succeeded": True}, "succeeded", None),
        ({"attempt": 2, "succeeded": True}, "failed", "unknown"),
        ({"attempt": 1, "by_owner": True}, "cancelled", "cancelled"),
    ],
)
def test_a_note_ends_only_its_own_attempt(crashed, troubles, note, state, cause):
    troubles(record := crashed(Phase.ENDED, (), urlencode(note)))
    assert (record.state.state, record.state.cause) == (state, cause)


# A function that is made to raise, and what in its arguments tells whose job it is working on.
FAULTS = {
    "its record is read": (records, "fold", lambda state, event: getattr(event, "token", "")),
    "it is observed": (advance, "observe", lambda context: context.record.id),
    "its evidence is read": (
        records.Record,
        "listing",
        lambda record, path: str(path) * (path.name == "ends"),
    ),
}


@pytest.mark.parametrize("position", [0, 2], ids=["the oldest", "the newest"])
@pytest.mark.parametrize("where", FAULTS)
def test_a_fault_in_one_job_stops_no_other(root, crashed, run, monkeypatch, where, position):
    jobs = sorted((crashed(Phase.ENDED) for _ in range(3)), key=lambda record: record.id)
    bad, (owner, name, whose) = jobs.pop(position), FAULTS[where]
    real = getattr(owner, name)

    def faulty(*arguments):
        if bad.id in whose(*arguments):
            raise RuntimeError
        return real(*arguments)

    monkeypatch.setattr(owner, name, faulty)
    acting = Root(root, "test").open_to_act()
    [result] = reconcile(Host(acting), [acting.record(bad.id)])
    assert isinstance(result.error, InternalError)

    rows = json.loads(run("list", "--json").stdout)
    reported = json.loads(run("report", "--json").stdout)["jobs"]
    for shown in (rows, reported):
        assert [each["state"] for each in shown if each["id"] != bad.id] == ["failed", "failed"]
    assert bad.id in [row["id"] for row in rows]
    answer = run("reconcile")
    assert (answer.returncode, f"{bad.id}: a fault in dunscaith" in answer.stderr) == (1, True)
    assert [record.refresh().state for record in jobs] == ["failed", "failed"]
