"""Text for a shell, in keys that no shell reads."""

import json

import pytest


@pytest.fixture
def warnings(run):
    def warnings(command=("true",), **keys):
        text = json.dumps({"command": command, "nodes": 1, **keys})
        answer = run("check", "-", "--json", input=text, scratch="/scratch")
        [verdict] = json.loads(answer.stdout)
        assert (answer.returncode, answer.stderr.count("warning: ")) == (
            0,
            len(verdict["warnings"]),
        )
        return verdict["warnings"]

    return warnings


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (["python", "fit.py", "--out", "$DISPATCH_CHECKPOINT"], "$DISPATCH_CHECKPOINT"),
        (["python", "fit.py", "--data=${SCRATCH}/data"], "$SCRATCH"),
        (["python", "fit.py", "${SEED:-1}"], "$SEED"),
        (["python", "fit.py", "$scratch"], "$scratch"),
        (["python", "fit.py", "-c", "$CONFIG"], "$CONFIG"),
        (["bash", "fit.sh", "$HOME"], "$HOME"),
        (["bash", "-c", 'fit "$1"', "-", "$HOME"], "$HOME"),
        (["python", "fit.py", "--run=$(date +%F)"], "$(...)"),
        (["python", "~/fit.py"], "~"),
        (["python", "fit.py", "--data=~/data"], "~"),
    ],
)
def test_what_a_shell_would_expand_is_named(warnings, command, named):
    [warning] = warnings(command)
    assert warning.startswith(f"{named} in command stays as it is")
    assert "[bash, -c, " in warning


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "echo $RANK"],
        ["/bin/bash", "-euo", "pipefail", "-c", "echo $RANK $(date)"],
        ["conda", "run", "bash", "-lc", "echo $RANK"],
        ["python3", "-c", "print('$HOME')"],
        ["python", "fit.py", "dir=${oc.env:HOME}", "lr=${optim.lr}", "x=${seed}", "~callbacks"],
        ["grep", "^loss.*$", "costs $5"],
    ],
    ids=" ".join,
)
def test_what_another_program_reads_is_left_alone(warnings, command):
    assert warnings(command) == []


def test_paths_and_variables_are_looked_at_too_and_no_value_is_shown(warnings):
    env = {"PATH": "$HOME/hush:$PATH", "PASSWORD": "a$B7hush"}
    launch = {"namespace": "launch", "logDir": "~/logs"}
    found = warnings(workDir="$HOME/fit", checkpoint="/scratch/$USER", env=env, extensions=[launch])
    assert [each.partition(" stays")[0] for each in found] == [
        *("$HOME in workDir", "$USER in checkpoint", "~ in logDir"),
        "the variable in the value of env PATH",
    ]
    assert "hush" not in "".join(found)


@pytest.mark.parametrize("value", ["$DISPATCH_JOB_ID", "run-${SLURM_JOB_ID}", "/tmp/$LOCAL_RANK"])
def test_a_variable_that_only_the_task_has_is_named_in_env(warnings, value):
    role = {"name": "a", "env": {"OF_A_ROLE": value}}
    found = warnings(
        env={"WANDB_RUN_ID": value}, extensions=[{"namespace": "launch", "roles": [role]}]
    )
    assert [each.rpartition(", or ")[2] for each in found] == [
        f"export {name} in setup" for name in ("WANDB_RUN_ID", "OF_A_ROLE")
    ]


@pytest.mark.parametrize(
    ("line", "action", "count"),
    [
        ("export OUT=runs/$SLURM_JOB_ID", {"action": "resubmit", "budget": 1}, 1),
        ("export OUT=runs/$SLURM_JOB_ID", {"action": "escalate"}, 0),
        ("export TMPDIR=/l/${SLURM_JOBID}", {"action": "resubmit", "budget": 1}, 0),
        ("echo job $SLURM_JOB_ID", {"action": "resubmit", "budget": 1}, 0),
    ],
)
def test_slurms_id_in_a_job_that_gets_another(warnings, line, action, count):
    rules = {"rules": [{"on": ["preempted"], **action}]}
    said = warnings(recovery=rules, extensions=[{"namespace": "launch", "setup": [line]}])
    assert ["$DISPATCH_JOB_ID" in each for each in said] == [True] * count
