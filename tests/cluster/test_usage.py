"""What jobs use, by the kernel's figures and a stand-in for nvidia-smi, and what follows."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, story, trainer

M = 1 << 20
# Takes a second of processor time, and 200 MiB that two forks share, until it is told to end.
# It keeps the first of its GPUs busy meanwhile.
WORK = """
import os, time
data = b"x" * (200 << 20)
gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")[:1]
with open(f"gpus/{os.environ['SLURMD_NODENAME']}.{gpu}", "w") as file:
    file.write("80 40000")
while time.process_time() < 1:
    pass
is_parent = os.fork() and os.fork()
while not os.path.exists("enough"):
    time.sleep(0.1)
while is_parent:
    try:
        os.wait()
    except ChildProcessError:
        break
"""


@pytest.fixture
def shell(me):
    """The submitter's variables, with the stand-in on PATH."""
    shutil.copy(Path(__file__).with_name("nvidia_smi.py"), me.home)
    (me.home / "work.py").write_text(WORK)
    me.directory("gpus")
    return me.wrap("nvidia-smi", f'exec {PYTHON} -IS "$home/nvidia_smi.py" "$@"')


def finish_when(job, is_seen):
    wait_for(lambda: (usage := job.status()["usage"]) and is_seen(usage), "the samples", 120)
    (job.me.home / "enough").touch()
    return job.await_end()


@pytest.mark.native
def test_a_job_is_told_what_would_be_enough_and_runs_with_that(me, shell):
    slurm = {"memory": "2G", "cpusPerNode": 4}
    job = me.submit([PYTHON, "work.py"], gpusPerNode=2, timeLimit="9h", slurm=slurm, shell=shell)
    status = finish_when(job, lambda usage: usage["gpuUtilization"] and usage["cpuSeconds"] >= 1)
    usage = status["attempts"][0]["usage"]
    assert 200 * M < usage["peakMemoryBytes"] < 300 * M
    assert 1 <= usage["cpuSeconds"] < 5
    assert (usage["cpus"], usage["memoryBytes"], usage["peakGpus"]) == (4, 2048 * M, 1)
    assert (usage["peakGpuMemoryBytes"], usage["gpuUtilization"] <= 0.4) == (40000 * M, True)
    assert all(status["fit"] in job.run(command).stdout for command in ("status", "report"))

    job.run("resubmit", *shlex.split(status["fit"]))
    status = job.await_end()
    usage = status["usage"]
    assert (status["state"], usage["gpus"], usage["cpus"] <= 2) == ("succeeded", 1, True)
    assert 300 * M < usage["memoryBytes"] <= 600 * M


@pytest.mark.native
def test_a_scripts_steps_are_measured_though_each_task_has_a_gpu_of_its_own(me, shell):
    options = "--nodes=2 --ntasks-per-node=2 --gpus-per-task=1 --mem=3G"
    job = me.submit_script(f"#SBATCH {options}", f"srun {PYTHON} work.py", shell=shell)
    status = finish_when(job, lambda u: u["peakGpus"] == 2 and u["peakMemoryBytes"] > 400 * M)
    usage = status["usage"]
    assert (status["state"], usage["gpus"], usage["gpuUtilization"] > 0) == ("succeeded", 4, True)
    assert 4 <= usage["cpuSeconds"] < 15
    assert usage["peakMemoryBytes"] < 700 * M


@pytest.mark.native
@pytest.mark.parametrize("total", ["--gpus=3", "--ntasks=3 --ntasks-per-gpu=1"])
def test_a_total_of_gpus_is_counted_once_over_the_nodes_that_slurm_chooses(me, shell, total):
    job = me.submit_script(f"#SBATCH {total} --mem=3G", f"srun {PYTHON} work.py", shell=shell)
    status = finish_when(job, lambda usage: usage["gpuUtilization"])
    assert (status["usage"]["nodes"], status["usage"]["gpus"], status["fit"]) == (2, 3, None)
    report = json.loads(job.run("report", "--json").stdout)["total"]
    assert report["gpuHours"] == pytest.approx(3 * report["runningSeconds"] / 3600, abs=0.002)


@pytest.mark.native
def test_a_packed_sweep_is_sized_by_its_largest_member_even_if_that_is_brief(me):
    code = "b'x' * (int(sys.argv[1]) << 20); open('id-' + os.environ['SLURM_JOB_ID'], 'w')"
    command = [PYTHON, "-c", f"import os, sys; {code}", "${size}"]
    flags = ["--sweep", "size=10,400", "--set", "extensions.sweep.pack=true"]
    sweep = me.submit(command, slurm={"memory": "2G"}, flags=flags)
    status = sweep.await_end()
    assert 400 * M < status["usage"]["peakMemoryBytes"] < 470 * M
    assert status["fit"] == "--set extensions.slurm.memory=800M"
    sweep.run("resubmit", *shlex.split(status["fit"]))
    assert sweep.await_end()["state"] == "succeeded"
    assert len({*me.home.glob("id-*")}) == 4


def test_idle_gpus_are_marked_and_told_of_and_end_the_attempt_with_a_save(me, shell):
    notify = {"on": ["idle"], "command": ["sh", "-c", "cat >>told"]}
    resilience = {"idleAfter": "8s", "notify": notify}
    (busy := me.home / "gpus/n1.1").write_text("50 900")
    keys = {"gpusPerNode": 2, "resilience": resilience, "slurm": {"exclude": ["n2", "n3"]}}
    job = me.submit(trainer("train", "done"), rule("non-zero-exit", "restart"), shell=shell, **keys)

    def row():
        return json.loads(me.run("list", "--json").stdout)[0]

    wait_for(lambda: (job.status()["usage"] or {}).get("idleSeconds", 0) > 12, "one to be idle")
    assert (row()["attention"], row()["problem"][:22]) == (True, "1 of 2 GPUs has been i")
    assert story(job.status()) == ["running", "none"]

    busy.unlink()
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert status["attempts"][0]["detail"].startswith("idle: ")
    assert (len(job.marks(1, "saved")), row()["attention"]) == (1, False)
    told = [json.loads(line)["idle"] for line in (me.home / "told").read_text().splitlines()]
    assert told[0].startswith("1 of 2 GPUs has been idle for ")
    assert [each.attempt for each in job.record.events if each.kind == "idled"].count(1) == 1


def test_gpus_that_cannot_be_read_are_never_taken_for_idle(me):
    broken = me.wrap("nvidia-smi", 'echo asked >>"$home/gpus/asked"; echo No devices were found')
    asked = me.directory("gpus") / "asked"
    job = me.submit(["sleep", "9"], gpusPerNode=1, resilience={"idleAfter": "1s"}, shell=broken)
    assert story(job.await_end()) == ["succeeded", "none"]
    assert asked.exists()
    assert "GPUs:    1, whose use is unknown" in job.run("status").stdout
