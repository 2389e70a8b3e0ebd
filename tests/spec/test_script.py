"""An sbatch script is read as a job, by its #SBATCH lines alone."""

from datetime import timedelta

import pytest

from dunscaith.errors import BadInputError
from dunscaith.spec.load import read_job
from dunscaith.spec.reading.layers import arguments, setting
from dunscaith.spec.script import submits_itself
from dunscaith.spec.settings import Settings
from dunscaith.submitting.retry import with_retries
from dunscaith_slurm.options import SlurmSettings
from tests.spec.reading import SLURM, SMALLEST, extension, read, refusal, rules

DEFAULT_RULE = "preempted node-lost requeued: requeue 10"


def script(header="", body="srun true", **options):
    return read(f"#!/bin/bash\n#SBATCH {header}\n{body}\n", "job.sbatch", **options)


def said(job):
    return [f"{' '.join(r.on)}: {r.action} {r.budget}" for r in job.file.recovery.rules]


@pytest.mark.parametrize(
    ("header", "expected"),
    {
        "-N2": {"nodes": 2},
        "-N 2 --partition gpu": {"nodes": 2, "partition": "gpu"},
        "--part=a,b --acco x --job y": {"partition": "a,b", "account": "x", "name": "y"},
        "-N2\n#SBATCH --nodes=3": {"nodes": 3},
        "-sN2": {"nodes": 2, "sbatch_args": ("--oversubscribe",)},
        "-J 'a # b' -C \"x|y\" # -N2": {"name": "a # b", "constraint": "x|y", "nodes": 1},
        "-N1\n##SBATCH -N2\n# SBATCH -N3\n #SBATCH -N4\n:\n#SBATCH -N5": {"nodes": 1},
        "-t 90": {"time_limit": timedelta(minutes=90)},
        "-t 10:30": {"time_limit": timedelta(minutes=10, seconds=30)},
        "-t 2-12": {"time_limit": timedelta(hours=60)},
        "-t 0-1:30": {"time_limit": timedelta(minutes=90)},
        "-t 1-00:00:01": {"time_limit": timedelta(days=1, seconds=1)},
        "--mem=2048": {"memory": 2048},
        "--mem=1025k": {"memory": 2},
        "--mem=0": {"memory": "all"},
        "--gres=gpu:a100:4": {"gpus_per_node": 4, "gpu_type": "a100"},
        "--mail-type=END\n#SBATCH --mail-type FAIL": {"sbatch_args": ("--mail-type=END,FAIL",)},
        "-N2-4 -o log": {"nodes": 2, "directives": ("--nodes=2-4", "--output=log")},
    }.items(),
)
def test_a_directive_becomes_its_key(header, expected):
    job = script(header)
    keys = dict(job.file) | dict(job.options["slurm"])
    assert {name: keys[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    {
        "#SBATCH -N2\nsrun a": "line 1: start the script with a line such as #!/bin/bash",
        "#!/bin/bash\n#SBATCH --time=soon": "line 2: .*write a time as sbatch takes it",
        "#!/bin/bash\n#SBATCH -J two words": "line 2: words is no option",
        "#!/bin/bash\n#SBATCH -J 'open": "line 2: a quote is left open",
        "#!/bin/bash\n#SBATCH -N\N{NO-BREAK SPACE}2": "line 2: a no-break space",
        "#!/bin/bash\n#SBATCH --signal=B:NOPE@9": "write a signal and the seconds",
        "#!/bin/bash\n#SBATCH -N1\n#SBATCH hetjob": "line 3: a heterogeneous script",
        "#!/bin/bash\n#SBATCH --container-image=a": "give it to the script's srun",
        "#!/bin/bash\n#SBATCH --array=0-999999999": "at most 10,000 members",
        "#!/bin/bash\n#PBS -l nodes=2": "line 2: this line is for another scheduler",
        "#!/bin/bash\r#SBATCH -N2\rsrun a\r": "line 1: it ends in a carriage return",
        "#!/bin/bash\n\n\0": "line 3: a script cannot have a NUL",
        "#!/bin/bash\n" + "#" * 2**20: "limit of 1 MiB",
    }.items(),
    ids=lambda each: each[:40],
)
def test_what_sbatch_would_refuse_or_cannot_be_kept_is_refused_with_its_line(text, message):
    with pytest.raises(BadInputError, match=f"^script job.sbatch: .*{message}"):
        read(text, "job.sbatch")


def test_a_script_from_windows_or_in_latin_1_is_the_same_job():
    clean = script("-N2", "echo a")
    saved = read(b"\xef\xbb\xbf#!/bin/bash\r\n#SBATCH -N2\r\necho a\r\n", "job.sbatch")
    assert saved == clean
    latin = read(b"#!/bin/sh\necho \xe9\n", "job")
    assert latin.script.text.encode(errors="surrogateescape") == b"#!/bin/sh\necho \xe9\n"


def test_flags_change_a_script_as_they_do_a_job_file():
    overrides = [setting("nodes=3"), setting("extensions.slurm.partition=b"), *arguments(["$x"])]
    job = read_job(b"#!/bin/bash\n#SBATCH -N2 -p a\n", "job.sh", [SLURM], Settings(), overrides)
    assert (job.file.nodes, job.options["slurm"].partition) == (3, "b")
    assert (job.file.command, job.name, job.launch.is_batch) == (("job.sh", "$x"), "job.sh", True)


def test_the_settings_fill_in_only_what_the_script_does_not_say():
    site = Settings(sections={"slurm": SlurmSettings(account="a", cpus_per_node=8, memory=100)})
    options = script("-c2 --mem-per-cpu=1G", settings=site).options["slurm"]
    assert (options.account, options.cpus_per_node, options.memory) == ("a", None, None)


def test_an_array_is_a_sweep():
    sweep = script("--array=1-7:3,9%2").sweep
    indices = [job.file.env["SLURM_ARRAY_TASK_ID"] for _, job, _ in sweep.members]
    assert (indices, sweep.max_running) == (["1", "4", "7", "9"], 2)
    assert all(job.script for _, job, _ in sweep.members)


def test_it_recovers_as_under_slurm_unless_it_says_no_requeue():
    assert (said(script()), script().implied_rules) == ([DEFAULT_RULE], 1)
    assert said(script("--no-requeue --requeue")) == [DEFAULT_RULE]
    assert said(script("--requeue --no-requeue")) == []


@pytest.mark.parametrize(
    ("retry", "for_script", "for_job_file"),
    [
        ("non-zero-exit:3", "non-zero-exit: restart 3", "non-zero-exit: restart 3"),
        ("time-limit", "time-limit: requeue 10", "time-limit: resubmit 10"),
        ("unknown,out-of-memory:2", *["unknown out-of-memory: resubmit 2"] * 2),
    ],
)
def test_retry_adds_the_quickest_action_that_can_serve(retry, for_script, for_job_file):
    assert said(with_retries(script(), [retry])) == [DEFAULT_RULE, for_script]
    assert said(with_retries(read(SMALLEST), [retry])) == [for_job_file]


def test_retry_takes_its_causes_from_earlier_rules_and_uses_a_spare():
    job = with_retries(script(), ["preempted:50"])
    assert said(job) == ["node-lost requeued: requeue 10", "preempted: requeue 50"]
    held = read(rules("on: [node-lost], action: hold"))
    assert said(with_retries(held, ["node-lost"])) == ["node-lost: resubmit 10"]
    spared = read(extension("resilience", "spareNodes: 1"))
    assert said(with_retries(spared, ["node-lost"])) == ["node-lost: restart 10"]


@pytest.mark.parametrize(
    ("retry", "message"),
    [
        ("timelimit", 'did you mean "time-limit"'),
        ("preempted:0", "at least 1"),
        ("held", "no one action can follow held"),
        ("requeued,unknown", "give each its own --retry"),
    ],
)
def test_a_wrong_retry_is_refused(retry, message):
    with pytest.raises(BadInputError, match=message):
        with_retries(script(), [retry])


@pytest.mark.parametrize(
    ("namespace", "key"), [("resilience", "spareNodes: 1"), ("resilience", "preload: [torch]")]
)
def test_a_batch_job_is_refused_what_it_cannot_have(namespace, key):
    text = extension(namespace, key).replace("[{", "[{namespace: launch, launcher: batch}, {")
    assert f"a batch job cannot have {key.partition(':')[0]}" in refusal(text)


def test_a_command_for_several_tasks_may_not_call_srun(tmp_path):
    (tmp_path / "job.sh").write_text("cd a\nsrun python train.py\n")
    text = f"command: [bash, job.sh]\nworkDir: {tmp_path}\nnodes: "
    assert "every task would run its srun" in refusal(text + "2")
    assert read(text + "1").file.nodes == 1


@pytest.mark.parametrize(
    ("line", "expected"),
    {
        'trap "sbatch $0" USR1': True,
        "[[ -e done ]] || sbatch -d afterany:1 ./job.sbatch": True,
        "sbatch evaluate.sbatch": False,
        'echo "Usage: sbatch $0 MODEL"': False,
        "# run it with: sbatch job.sbatch": False,
    }.items(),
)
def test_a_script_that_submits_itself_is_known(line, expected):
    assert submits_itself(script(body=line).script) is expected
