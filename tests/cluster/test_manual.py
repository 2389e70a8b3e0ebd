"""The README's job, the tutorial and the task pages work as they are written."""

import re
import shutil

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import story
from tests.cluster.test_trainers import STEPS, steps
from tests.hooks.unedited import THEIRS
from tests.manual.pages import CHECKOUT, DOCS, README, TASKS, blocks, name, session

# Who runs `status` sees the state that the page shows only after a while.
ASKED_UNTIL_SO = "dunscaith status"
FAILURES = DOCS / "tasks/failures.md"


def outline(text):
    """Without what differs from run to run: ids, numbers, durations and the columns' widths."""
    text = re.sub(r"\b[0-9A-Z]{26}\b|\d[\dhms]*", "N", text)
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines())


def is_as_shown(printed, shown):
    pattern = "(.*\n)*".join(map(re.escape, outline(shown).split("…\n")))
    return re.fullmatch(pattern, outline(printed))


def type_in(cluster, command, shown, directory):
    printed = ""

    def ask():
        nonlocal printed
        printed = cluster.run(
            "bash", "-c", f"exec 2>&1; {command}", cwd=directory, timeout=900
        ).stdout
        return is_as_shown(printed, shown) or not command.startswith(ASKED_UNTIL_SO)

    try:
        wait_for(ask, command)
    finally:
        assert is_as_shown(printed, shown), f"$ {command}\n{printed}"
    return printed


def test_the_tutorial(me, cluster, home):
    directory, printed = home, ""
    for block in blocks(DOCS / "tutorial.md"):
        if block.file:
            cluster.run("tee", block.file, input=block.text, cwd=directory)
        for command, shown in session(block):
            printed += type_in(cluster, command, shown, directory)
            directory = directory.joinpath(*re.findall(r"\bcd (\w+)", command))
    [saved] = re.findall(r"saved step (\d+)", printed)
    assert printed.endswith(f"starting after step {saved}\nstep {int(saved) + 1}\n")
    assert len(list(directory.glob("logs/count-*/attempt-*/*.log"))) == 2


@pytest.mark.native
def test_the_readmes_trainer_loses_no_step_to_its_time_limit(me, cluster, home):
    [file], [console] = blocks(README, "bash"), blocks(README, "console")
    shutil.copy(CHECKOUT / "examples/trainer/train.py", home)
    (home / "job.sbatch").write_text(file.text)
    [(submit, _), _] = session(console)
    waiting = cluster.start("bash", "-c", f"PATH={THEIRS}:$PATH {submit}", cwd=home)
    job = me.job(waiting.stdout.readline())

    def steps_of_ended_attempts():
        ended = (each.number for each in job.state.attempts if each.end)
        logs = (job.record.paths.attempt(number).logs.glob("*.log") for number in ended)
        return [step for paths in logs for path in paths for step in steps(path.read_text())]

    # A busy machine spends most of two minutes on imports, so only one stop in training is awaited.
    wait_for(steps_of_ended_attempts, "the time limit to stop the training", 900)
    cluster.admin("scontrol", "update", f"JobId={job.slurm_id}", "TimeLimit=20")
    assert waiting.wait(900) == 0
    state, *stopped, last = story(job.status())
    assert (state, set(stopped), last) == ("succeeded", {"time-limit requeue"}, "none")
    # Trainer logs each step on both nodes.
    assert sorted(steps_of_ended_attempts()) == sorted([*range(1, STEPS + 1)] * 2)


@pytest.mark.native
@pytest.mark.parametrize("page", [page for page in TASKS if page != FAILURES], ids=name)
def test_a_task_pages_job_file_runs(me, cluster, home, page):
    """With programs that only say that they ran, and with this cluster's directories."""
    for directory in (home, me.directory("project")):
        for script in ("train.py", "evaluate.py"):
            (directory / script).write_text("print('it ran')")
    (me.directory("venv/bin") / "activate").touch()
    shell = me.wrap("module", "true")
    # The stand-in GPUs cannot run CUDA, so the health check's torch is one too.
    if "healthCheck" in page.read_text():
        shell |= me.wrap("python", "true")
    for block in blocks(page, "yaml"):
        text = block.text.replace("/scratch", str(me.directory("scratch")))
        if block.is_settings:
            me.configure(text.replace("partition: gpu", "partition: batch"))
            continue
        (home / "job.yaml").write_text(text)
        submitted = me.run("submit", "job.yaml", "--follow", env=shell, timeout=300)
        assert "it ran" in submitted.stderr
        assert "warning" not in submitted.stderr


@pytest.mark.native
def test_the_job_that_fails_does_so_as_its_page_shows(me, cluster, home):
    [file], [console] = blocks(FAILURES, "yaml"), blocks(FAILURES, "console")
    me.run("submit", "-", input=file.text)
    [(command, shown)] = session(console)
    assert "memory=1200M" in type_in(cluster, command, shown, home)
