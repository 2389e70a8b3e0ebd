"""`resubmit` does not silently run a job whose file has been edited."""

import os

import pytest

import dunscaith
from dunscaith.errors import BadInputError
from dunscaith.spec.reading.layers import node_of
from dunscaith.spec.source import source_of

FILE = "command: [fit, --lr, '1']\nnodes: 1\ntimeLimit: 1h\nenv: {OLD: a, KEPT: b}\n"
SWEEP = "command: [fit, '${x}']\nnodes: 1\nextensions: [{namespace: sweep, grid: {x: [1, 2]}}]\n"
SCRIPT = "#!/bin/bash\n#SBATCH --time=60 --no-requeue\n\nfit --lr 1\n"


@pytest.fixture
def submit(bench):
    def submit(text, *flags, name="job.yaml", ends=True):
        (bench.home / name).write_text(text)
        answer = bench.command("submit", name, "--adapter=local", *flags)
        assert answer.returncode == 0, answer.stderr
        if ends:
            bench.end(answer.stdout.strip(), "failed")
        return answer.stdout.strip()

    return submit


def edit(bench, old, new, name="job.yaml"):
    path, before = bench.home / name, (bench.home / name).stat().st_mtime_ns
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before + 10**9,) * 2)


def environment(bench, job):
    record = bench.record(job)
    values = record.read_revised(record.paths.environment, record.job)
    return {name: values[name] for name in record.job.env_names}


def test_it_names_what_differs_and_runs_nothing(bench, submit, monkeypatch):
    job = submit(FILE)
    edit(bench, "1h\nenv: {OLD: a,", "2h\nenv: {NEW: hunter2,")
    monkeypatch.chdir("/")
    with pytest.raises(BadInputError) as caught:
        dunscaith.resubmit(job)
    assert str(caught.value).splitlines()[:-1] == [
        f"{bench.home}/job.yaml has changed since job {job} was submitted:",
        "  timeLimit was 1h, and is 2h",
        "  env.OLD is gone",
        "  env.NEW is new",
    ]
    assert bench.command("resubmit", "--state=failed").returncode == 2
    assert bench.state(job) == "failed"


def test_it_takes_the_edits_and_keeps_the_flags_and_is_then_up_to_date(bench, submit):
    job = submit(FILE, "--set", "nodes=2", "--env", "FLAG=c")
    edit(bench, "'1']", "'2']")
    edit(bench, "OLD: a", "NEW: d")
    assert bench.command("resubmit", job, "--from-file", "--set=timeLimit=3h").returncode == 0
    ran = dunscaith.status(job).attempts[-1].ran_with
    assert (ran.command, ran.nodes, ran.time_limit.seconds) == (("fit", "--lr", "2"), 2, 3 * 3600)
    assert environment(bench, job) == {"KEPT": "b", "FLAG": "c", "NEW": "d"}
    bench.end(job, "failed")
    assert bench.command("resubmit", job).returncode == 0


def test_it_runs_the_old_job_if_asked(bench, submit):
    job = submit(FILE)
    edit(bench, "'1']", "[")
    assert "mend the job's file, or pass --ignore-file" in bench.command("resubmit", job).stderr
    assert bench.command("resubmit", job, "--ignore-file").returncode == 0
    assert bench.record(job).job.command == ("fit", "--lr", "1")


@pytest.mark.parametrize(
    "change",
    [
        lambda bench: edit(bench, "nodes: 1\n", "# a remark\r\nnodes:   1\r\ncheckpoint:\n"),
        lambda bench: edit(bench, "[fit, --lr, '1']", '\n- "fit"\n- --lr\n- "1"'),
        lambda bench: (bench.home / "job.yaml").unlink(),
    ],
    ids=["remarks", "layout", "gone"],
)
def test_what_changes_no_key_is_no_edit(bench, submit, change):
    job = submit(FILE)
    change(bench)
    assert bench.command("resubmit", job).returncode == 0


@pytest.mark.parametrize(
    ("flags", "old", "new", "reason"),
    [
        ((), "nodes: 1", "nodes: 1\nworkDir: /tmp", "a job's workDir cannot be changed"),
        (("--", "--seed"), "'1']", "'2']", "command has been edited, and a flag had changed it"),
        ((), "nodes: 1", "nodes: 0", "write a number that is at least 1"),
    ],
)
def test_an_edit_that_cannot_be_taken_is_refused(bench, submit, flags, old, new, reason):
    job = submit(FILE, *flags)
    edit(bench, old, new)
    answer = bench.command("resubmit", job, "--from-file")
    assert (answer.returncode, reason in answer.stderr, bench.state(job)) == (2, True, "failed")


def test_a_key_that_is_taken_out_goes_back_to_the_settings(bench, submit):
    bench.configure(resilience={"stallAfter": "1h"})
    job = submit(FILE + "extensions: [{namespace: resilience, stallAfter: 1m, grace: 1m}]")
    edit(bench, ", stallAfter: 1m, grace: 1m", "")
    dunscaith.resubmit(job, from_file=True)
    resilience = bench.record(job).job.resilience
    assert (resilience.stall_after.seconds, resilience.grace) == (3600, None)


def test_the_dotenv_files_and_the_secrets_count_and_no_secret_is_kept(bench, submit):
    (bench.home / "plain").write_text("LR=1\n")
    launch = "extensions: [{namespace: launch, envFile: plain, secrets: {TOKEN: hunter2}}]"
    job = submit(FILE + launch)
    edit(bench, "LR=1", "LR=2", "plain")
    edit(bench, "hunter2", "hunter3")
    said = bench.command("resubmit", job).stderr
    assert "env.LR is changed\n  perhaps its secrets" in said
    assert "hunter" not in said
    dunscaith.resubmit(job, from_file=True)
    assert (environment(bench, job)["LR"], bench.secrets(job)) == ("2", {"TOKEN": "hunter3"})
    bench.end(job)
    bench.reconcile_related(job)
    assert bench.holders_of("hunter") == []


def test_a_script_runs_with_its_new_text_and_directives(bench, submit):
    job = submit(SCRIPT, name="job.sh")
    edit(bench, "60", "90", "job.sh")
    edit(bench, "--lr 1", "--lr 2", "job.sh")
    said = bench.command("resubmit", job).stderr
    assert "timeLimit was 1h, and is 1h30m\n  its text, at lines 2, 4\n" in said
    dunscaith.resubmit(job, from_file=True)
    bench.end(job, "failed")
    dunscaith.resubmit(job, set={"nodes": 2})
    record = bench.record(job)
    assert "--lr 2" in record.read_revised(record.paths.script, record.job)["text"]
    assert record.job.time_limit.seconds == 5400


def test_a_sweep_differs_until_all_its_members_have_the_edit(bench, submit):
    sweep = submit(SWEEP, ends=False)
    bench.run(sweep, "succeeded", "failed")
    edit(bench, "[fit,", "[fit2,")
    first, second = bench.members(sweep)
    assert bench.command("resubmit", second).returncode == 2
    dunscaith.resubmit(sweep, failed=True, from_file=True)
    bench.run(sweep, "succeeded")
    commands = [bench.record(each).job.command for each in (first, second)]
    assert commands == [("fit", "1"), ("fit2", "2")]
    assert bench.command("resubmit", sweep).returncode == 2
    dunscaith.resubmit(sweep, from_file=True)
    bench.run(sweep, "succeeded", "succeeded")
    assert bench.record(first).job.command == ("fit2", "1")
    assert bench.command("resubmit", sweep).returncode == 0


@pytest.mark.parametrize("name", ["job.yaml", "job.sh"])
def test_an_edit_that_some_members_have_taken_differs_when_it_is_undone(bench, submit, name):
    text = SWEEP if name == "job.yaml" else SCRIPT.replace("--no-requeue", "--no-requeue -a 0-1")
    sweep = submit(text, name=name, ends=False)
    bench.run(sweep, "succeeded", "failed")
    edit(bench, "fit", "fit2", name)
    dunscaith.resubmit(sweep, failed=True, from_file=True)
    bench.run(sweep, "failed")
    edit(bench, "fit2", "fit", name)
    assert "an edit that is undone" in bench.command("resubmit", sweep, "--failed").stderr
    dunscaith.resubmit(sweep, from_file=True)
    bench.run(sweep, "succeeded", "succeeded")
    record = bench.record(bench.members(sweep)[1])
    script = record.read_revised(record.paths.script, record.job) if name == "job.sh" else {}
    assert "fit2" not in f"{record.job.command}{script}"


def test_a_flag_outlives_the_key_that_it_has_replaced(bench, submit):
    job = submit(FILE, "--set=timeLimit=9h", "--env=OLD=flag")
    edit(bench, "timeLimit: 1h\nenv: {OLD: a,", "env: {")
    dunscaith.resubmit(job, from_file=True)
    assert bench.record(job).job.time_limit.seconds == 9 * 3600
    assert environment(bench, job)["OLD"] == "flag"


def test_an_edit_does_not_undo_a_later_flag(bench, submit):
    job = submit(FILE)
    dunscaith.resubmit(job, set={"command.2": "5"})
    bench.end(job, "failed")
    edit(bench, "[fit,", "[fit2,")
    assert "a flag had changed it" in bench.command("resubmit", job, "--from-file").stderr


@pytest.mark.parametrize("name", ["job.yaml", "job.sh"])
def test_a_retry_can_be_added_to_a_job_that_has_crashed(bench, submit, name):
    job = submit(FILE if name == "job.yaml" else SCRIPT, name=name)
    assert "With `--retry non-zero-exit`" in bench.command("status", job).stdout
    assert bench.command("resubmit", job, "--retry", "non-zero-exit:3").returncode == 0
    dunscaith.update(job, retry=["time-limit:2"])
    budgets = [(each.on, each.budget) for each in dunscaith.status(job).budgets]
    assert budgets[-2:] == [(("non-zero-exit",), 3), (("time-limit",), 2)]


def test_the_files_secret_does_not_replace_a_flags(bench, submit):
    job = submit(FILE + "extensions: [{namespace: launch, secrets: {T: dummy}}]", "--secret=T=real")
    edit(bench, "1h", "2h")
    assert "say which with --secret" in bench.command("resubmit", job, "--from-file").stderr
    assert bench.command("resubmit", job, "--from-file", "--secret=T=real").returncode == 0
    bench.end(job, "failed")
    edit(bench, ", secrets: {T: dummy}", "")
    assert "secret T cannot be taken out" in bench.command("resubmit", job, "--from-file").stderr
    assert bench.secrets(job) == {"T": "real"}


def test_a_dotenv_file_that_is_gone_or_replaced_by_a_flag_is_no_edit(bench, submit):
    for name in "abc":
        (bench.home / name).write_text(f"{name.upper()}=1\n")
    launch = "extensions: [{namespace: launch, envFile: a, secretsFile: c}]"
    job = submit(FILE + launch, "--set=extensions.launch.envFile=b")
    edit(bench, "1", "2", "a")
    (bench.home / "c").unlink()
    assert bench.command("resubmit", job).returncode == 0
    bench.end(job, "failed")
    edit(bench, "1h", "2h")
    dunscaith.resubmit(job, from_file=True)
    assert ("A" in environment(bench, job), bench.secrets(job)) == (False, {"C": "1"})


def test_a_manifests_bucket_keys_are_not_kept():
    root = node_of({"outputs_s3": {"url": "s3://a", "access_key": "AK", "secret_key": "hunter2"}})
    assert b"hunter2" not in source_of("manifest", __file__, root, ()).encode()


def test_an_edited_manifest_is_named_too(bench):
    (bench.home / "job.yaml").write_text("kind: job\nrun: fit 1\n")
    job = bench.command("launch", "job.yaml", "--adapter=local").stdout.strip()
    bench.end(job, "failed")
    edit(bench, "fit 1", "fit 2")
    assert "run was fit 1, and is fit 2" in bench.command("resubmit", job).stderr
    assert "run `dunscaith launch " in bench.command("resubmit", job, "--from-file").stderr
