"""`resubmit --sweep`: a sweep gains the points that it lacks, as the same job."""

import json
from itertools import count

import pytest

import dunscaith
from dunscaith.errors import BadInputError
from dunscaith.groups.sweep import actions
from dunscaith.records.disk import Disk
from dunscaith.records.sweep import Sweep
from dunscaith.spec.job import MemberSpec
from dunscaith.spec.members import gather
from dunscaith.spec.reading.layers import axis
from dunscaith.spec.sweep import SweepLimits

GRID = {"grid": {"lr": ["1e-4", "3e-4"], "seed": [1, 2]}, "maxRunning": 9}


def submit(bench, sweep=GRID, launch=None, retry=(), **top):
    extensions = [{"namespace": "sweep", **sweep}, {"namespace": "launch", **(launch or {})}]
    file = {"command": ["fit", "${lr}", "${seed}"], "nodes": 1, "extensions": extensions, **top}
    job = dunscaith.load(file, retry=retry)
    return dunscaith.submit(job, adapter="local", warn=bench.warnings.append).id


def add(sweep, *axes, **keys):
    return dunscaith.resubmit(sweep, [*map(axis, axes)], **keys)


def points(sweep):
    return ["/".join(each.params.values()) for each in dunscaith.status(sweep).jobs]


def attempts(bench, sweep):
    return [len(bench.record(each).state.attempts) for each in bench.members(sweep)]


@pytest.mark.parametrize("finished", [0, 4])
def test_only_the_new_points_run(bench, finished):
    sweep = submit(bench)
    bench.run(sweep, *["succeeded"] * finished)
    assert add(sweep, "lr=3e-3,1e-4").warning == "members added: 2"
    assert points(sweep)[4:] == ["3e-3/1", "3e-3/2"]
    bench.run(sweep, *["succeeded"] * (6 - finished))
    assert (bench.state(sweep), attempts(bench, sweep)) == ("succeeded", [1] * 6)
    job = bench.record(bench.members(sweep)[5]).job
    assert (job.name, job.command) == ("job-5", ("fit", "3e-3", "2"))

    events = len(bench.record(sweep).events)
    again = add(sweep, "lr=0.003,0.0001")
    assert "lr=0.003 is taken for 3e-3" in again.warning
    assert "none is added" in again.warning
    assert (again.state, len(bench.record(sweep).events)) == ("succeeded", events)
    assert bench.command("prune", sweep).returncode == 0
    assert list(bench.host.root.job_ids()) == []


def test_new_members_wait_behind_those_that_have_not_started(bench):
    sweep = bench.submit("ab")
    add(sweep, "x=c")
    bench.run(sweep, "failed")
    dunscaith.resubmit(sweep, failed=True)
    add(sweep, "x=d")
    order = []
    for _ in range(4):
        [queued] = filter(bench.is_queued, filter(None, bench.members(sweep)))
        order.append(bench.record(queued).job.command[1])
        bench.end(queued)
    assert (order, bench.state(sweep)) == ([*"bcad"], "succeeded")


@pytest.mark.parametrize(
    ("axes", "new"),
    [
        (["lr=3"], ["3/a", "3/b"]),
        (["lr=1"], ["1/b"]),
        (["lr=3,3.0", "seed=a"], ["3/a"]),
    ],
)
def test_values_are_crossed_with_the_other_axes_of_the_points(bench, axes, new):
    sweep = submit(bench, {"points": [{"lr": 1, "seed": "a"}, {"lr": 2, "seed": "b"}]})
    add(sweep, *axes)
    assert points(sweep)[2:] == new


def test_values_may_be_pythons_own(bench):
    sweep = submit(bench)
    dunscaith.resubmit(sweep, sweep={"lr": (1e-4, 0.5)})
    assert points(sweep)[4:] == ["0.5/1", "0.5/2"]


def test_a_new_member_is_what_submit_and_the_updates_would_have_made(bench, monkeypatch):
    (bench.home / "vars").write_text("FROM_FILE=old\n")
    (bench.home / "keys").write_text("KEY=hidden-1\n")
    monkeypatch.setenv("INHERITED", "old")
    bench.configure(resilience={"stopSignal": "SIGUSR1"})
    launch = {"envFile": "vars", "secretsFile": "keys", "secrets": {"TOKEN": "hidden-2"}}
    launch |= {"setup": ["echo ${lr}"], "logDir": "logs/${lr}", "ttl": "${seed}h"}
    keys = {"launch": launch, "env": {"LR": "${lr}"}, "nodes": "${seed}", "retry": ["time-limit"]}
    grown = submit(bench, {"grid": {"lr": ["a"], "seed": [1]}}, **keys)
    whole = submit(bench, {"grid": {"lr": ["a", "b c"], "seed": [1, 2]}}, **keys)
    for sweep in (grown, whole):
        change = {"set": {"command.-": "--tag=${lr}"}, "secrets": {"LATER": "hidden-3"}}
        dunscaith.update(sweep, **change)

    (bench.home / "vars").write_text("FROM_FILE=new\n")
    (bench.home / "keys").unlink()
    monkeypatch.setenv("INHERITED", "new")
    bench.configure(resilience={"stopSignal": "SIGUSR2"})
    (elsewhere := bench.home / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    add(grown, "lr=b c", "seed=2")

    def made(sweep, index):
        _, job, private, _ = Sweep(bench.host.root, bench.record(sweep)).blueprint(index)
        return job.model_dump(exclude={"id", "created", "name"}), private

    assert made(grown, 1) == made(whole, 3)
    member = bench.record(bench.members(grown)[1])
    assert member.job.command == ("fit", "b c", "2", "--tag=b c")
    assert member.job.launch.setup == ("echo 'b c'",)
    assert bench.secrets(member.id) == {"KEY": "hidden-1", "TOKEN": "hidden-2", "LATER": "hidden-3"}
    for sweep in (grown, whole):
        dunscaith.cancel(sweep)
    assert bench.holders_of("hidden-") == []
    with pytest.raises(BadInputError, match="give KEY, LATER, TOKEN again"):
        add(grown, "lr=d")
    add(grown, "lr=d", "seed=1", secrets=dict.fromkeys(["KEY", "LATER", "TOKEN"], "new"))
    assert set(bench.secrets(bench.members(grown)[2]).values()) == {"new"}


def test_a_change_goes_to_the_members_that_the_command_runs(bench):
    sweep = bench.submit("ab")
    bench.run(sweep, "succeeded", "failed")
    add(sweep, "x=c", failed=True, set={"command.-": "-v", "extensions.sweep.maxRunning": 3})
    assert "lack what was changed for only some others: command.-" in add(sweep, "x=d").warning
    commands = [bench.record(each).job.command[1:] for each in bench.members(sweep)]
    assert commands == [("a",), ("b", "-v"), ("c", "-v"), ("d",)]
    assert [*map(bench.is_queued, bench.members(sweep))] == [False, True, True, True]


@pytest.mark.parametrize(
    ("keys", "values", "message"),
    [
        ({}, "rl=1", 'no axis "rl"'),
        ({"nodes": "${seed}"}, "seed=many", r"member 4 \(lr=1e-4, seed=many\)"),
        ({"command": ["sh", "-c", "ssh n1 fit ${lr} ${seed}"]}, "lr=a;b", "cannot be kept as text"),
        ({"checkpoint": "/dev/null/${lr}/${seed}"}, "lr=./1e-4", "share the checkpoint"),
        ({"launch": {"resultFile": "${lr}/${seed}"}}, "lr=./1e-4", "share the result file"),
        ({}, "lr=" + ",".join(map(str, range(1, 5000))), "limit of 10,000 members"),
    ],
    ids=["axis", "count", "quoting", "checkpoint", "result file", "size"],
)
def test_a_refused_point_leaves_the_sweep_as_it_was(bench, keys, values, message):
    sweep = submit(bench, **keys)
    bench.run(sweep, *["succeeded"] * 4)
    with pytest.raises(BadInputError, match=message):
        add(sweep, values)
    assert (bench.state(sweep), len(points(sweep))) == ("succeeded", 4)


def test_a_new_members_checkpoint_is_its_own(bench):
    sweep = bench.submit("a", checkpoint=f"{bench.home}/${{x}}")
    other = bench.submit(checkpoint=f"{bench.home}/b")
    with pytest.raises(BadInputError, match=other):
        add(sweep, "x=b")
    add(sweep, "x=c")
    with pytest.raises(BadInputError, match=sweep):
        bench.submit(checkpoint=f"{bench.home}/c")


def test_only_a_sweep_that_has_its_file_gains_members(bench):
    composed = gather("hydra", [MemberSpec({"x": "a"}, bench.load())], SweepLimits())
    with pytest.raises(BadInputError, match="has not kept its file"):
        add(dunscaith.submit(composed, adapter="local").id, "x=b")
    bench.end(job := bench.submit())
    with pytest.raises(BadInputError, match="is not a sweep"):
        add(job, "x=b")
    assert "name the sweep" in bench.command("resubmit", "--name=*", "--sweep=x=b").stderr


@pytest.mark.parametrize("rival", ["x=b", "x=c"])
def test_two_commands_at_once_add_each_point_once(bench, monkeypatch, rival):
    def overtaken(*arguments, real=actions.write_revision):
        monkeypatch.setattr(actions, "write_revision", real)
        add(sweep, rival)
        real(*arguments)

    bench.run(sweep := bench.submit("a"), "succeeded")
    monkeypatch.setattr(actions, "write_revision", overtaken)
    add(sweep, "x=b")
    assert sorted(points(sweep)) == sorted({"a", "b", rival[-1]})
    bench.run(sweep, *["succeeded"] * (len(points(sweep)) - 1))
    assert (bench.state(sweep), {*attempts(bench, sweep)}) == ("succeeded", {1})


def test_a_command_that_dies_at_any_write_can_be_repeated(bench, monkeypatch):
    class Killed(BaseException):
        pass

    def draft(*arguments, real=Disk.draft):
        if next(writes) >= fatal:
            raise Killed
        return real(*arguments)

    for fatal in count():  # noqa: B007
        bench.run(sweep := bench.submit("a"), "succeeded")
        with monkeypatch.context() as patch:
            writes = count()
            patch.setattr(Disk, "draft", draft)
            try:
                add(sweep, "x=b")
                break
            except Killed:
                pass
        bench.advance(minutes=20)
        add(sweep, "x=b")
        bench.run(sweep, "succeeded")
        status = json.loads(bench.command("status", sweep, "--json").stdout)
        assert (status["state"], status["counts"]) == ("succeeded", {"succeeded": 2})
    assert fatal > 8
