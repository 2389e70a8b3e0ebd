"""Jobs in images, under the real Apptainer."""

import sys
from pathlib import Path

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story
from tests.cluster.test_causes import preempt

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("images")]

# Lends the machine's Python to the image.
PACKAGES = Path(pytest.__file__).resolve().parents[1]
WITH_PYTHON = [f"{at}:{at}:ro" for at in ("/usr", sys.prefix, PACKAGES, Path(__file__).parents[2])]
# Carries Pyxis's flags out with Apptainer. It shows that the inner step works, not that Pyxis does.
# It notes each image that Pyxis would unpack, and a named container is a file that says so.
PYXIS_STAND_IN = """
[[ $* == *--container-image=* ]] || exec $real "$@"
while [[ $1 != -- ]]; do
  case $1 in
    --container-image=*) image=${1#*=} ;;
    --container-mounts=*) inner+=("--bind=${1#*=}") ;;
    --container-workdir=*) inner+=("--pwd=${1#*=}") ;;
    --container-name=*:no_exec) name=${1#*=} name=$home/enroot/pyxis_${name%:*} ;;
    --no-container-entrypoint) ;;
    *) outer+=("$1") ;;
  esac
  shift
done
if [[ ! -e $name ]]; then
  hostname >>$home/unpacked
  [[ ! $name ]] || { sleep 1; touch $name; }
fi
exec $real "${outer[@]}" $apptainer exec --no-eval "${inner[@]}" "$image" "${@:2}"
"""
ENROOT_STAND_IN = 'cd $home/enroot; if [[ $1 == list ]]; then ls; else rm "$3"; fi'


def with_pyxis(me, images):
    """Returns the submitter's variables."""
    me.configure(images=images | {"runtime": "pyxis"})
    me.directory("enroot")
    me.wrap("enroot", ENROOT_STAND_IN)
    return me.wrap("srun", f"apptainer={images['program']}\n{PYXIS_STAND_IN}")


def test_an_image_with_no_python_gets_its_mounts_gpus_and_variables(me, home):
    data, share, source = (me.directory(name) for name in ("a, b", "share", "source"))
    (data / "rows").write_text("rows\n")
    (source / "run.sh").write_text(
        'command -v python3 python; pwd; cat /data/rows; echo "$CUDA_VISIBLE_DEVICES $PATH_LIKE"\n'
        'echo "$TOKEN" >/share/token; echo "$RANK" >"/out/rank $RANK"\n'
        "for place in /workspace /data; do touch $place/x 2>/dev/null && echo $place; done; true"
    )
    me.configure(volumes={"rows": str(data)}, share=str(share))
    text = "$(id) `id` \"a\nb' $HOME"
    job = me.launch(
        run="sh run.sh",
        image="small",
        nodes=2,
        resources={"gpu": "h100:2"},
        env={"PATH_LIKE": text},
        secrets={"TOKEN": "hush"},
        workdir="source",
        outputs="/out",
        share="/share",
        volumes=["rows:/data:ro"],
    )
    assert story(job.await_end()) == ["succeeded", "none"]
    assert job.run("logs").stdout == f"/workspace\nrows\n0,1 {text}\n" * 2
    assert (share / "token").read_text() == "hush\n"
    job.run("pull", "pulled")
    assert {path.name: path.read_text() for path in (home / "pulled").iterdir()} == {
        "rank 0": "0\n",
        "rank 1": "1\n",
    }


def test_each_member_has_its_result_from_the_same_path_in_its_image(me):
    launch = {"image": "small", "outputs": "/out", "resultFile": "/out/result.json"}
    command = ["sh", "-c", """echo '{"x": ${x}}' >/out/result.json"""]
    sweep = me.submit(command, launch=launch, flags=["--sweep=x=1,2"])
    assert [each["result"] for each in sweep.await_end()["jobs"]] == [{"x": 1}, {"x": 2}]


@pytest.mark.parametrize("runtime", ["apptainer", "pyxis"])
def test_the_stop_signal_and_recovery_reach_through_an_image(me, cluster, home, images, runtime):
    script = (
        'save=$DISPATCH_CHECKPOINT/$RANK; [ -e "$save" ] && exit\n'
        'trap "sleep 2; echo USR1 >>$save; exit" USR1\n'
        "touch journal/$RANK.ready; while :; do sleep 0.1; done"
    )
    keys = {"launch": {"image": "small"}, "resilience": {"stopSignal": "SIGUSR1"}}
    keys |= {"nodes": 2, "checkpoint": str(home / "saves"), "slurm": {"partition": "grace"}}
    if runtime == "pyxis":
        keys["shell"] = with_pyxis(me, images)
    job = me.submit(["sh", "-c", script], rule("preempted", "resubmit"), **keys)
    wait_for(lambda: len(list(me.journal.glob("*.ready"))) == 2)
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "preempted resubmit", "none"]
    assert [path.read_text() for path in (home / "saves").iterdir()] == ["USR1\n"] * 2


def test_under_pyxis_a_nodes_tasks_share_a_container_and_keep_their_places(me, home, images):
    command = ["sh", "-c", "echo $SLURM_PROCID $SLURM_NTASKS $SLURM_CPUS_PER_TASK"]
    keys = {"nodes": 2, "slurm": {"cpusPerNode": 4}, "launch": {"image": "small"}}
    job = me.submit(command, shell=with_pyxis(me, images), procsPerNode=2, **keys)
    assert story(job.await_end()) == ["succeeded", "none"]
    assert job.run("logs").stdout == "0 4 2\n1 4 2\n2 4 2\n3 4 2\n"
    assert sorted((home / "unpacked").read_text().split()) == ["n1", "n2"]
    assert [*(home / "enroot").iterdir()] == []


@pytest.mark.parametrize(
    "launcher", [[], [f"{sys.prefix}/bin/torchrun", "--no-python"]], ids=["plain", "torchrun"]
)
def test_under_pyxis_a_kill_for_memory_is_out_of_memory(me, images, launcher):
    command = [*launcher, "sh", "-c", "sleep 1; exec tail /dev/zero"]
    keys = {"slurm": {"memory": "600M"}, "launch": {"image": "small", "volumes": WITH_PYTHON}}
    status = me.submit(command, shell=with_pyxis(me, images), **keys).await_end(300)
    assert story(status) == ["failed", "out-of-memory"]
    assert status["attempts"][0]["detail"].startswith("host memory")


def test_torchrun_in_an_image_gives_the_first_failure_and_restarts(me):
    command = [f"{sys.prefix}/bin/torchrun", "trainer.py", "crash:7@3", "done"]
    launch = {"image": "small", "volumes": WITH_PYTHON}
    keys = {"nodes": 2, "procsPerNode": 2, "launch": launch}
    status = me.submit(command, rule("non-zero-exit", "restart"), **keys).await_end(300)
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    first = status["attempts"][0]
    assert (first["failure"]["rank"], first["exitCode"]) == (3, 7)
    assert first["failure"]["lastLines"][-1] == "the loss is not a number"


def test_workers_in_an_image_write_to_a_log_dir_outside_it(me, home):
    logs, work = me.directory("logs"), me.directory("work")
    launch = {"image": "small", "volumes": WITH_PYTHON, "logDir": str(logs)}
    command = [f"{sys.prefix}/bin/torchrun", "--no-python", "/bin/echo", "hello"]
    job = me.submit(command, launch=launch, workDir=str(work))
    assert job.await_end(300)["state"] == "succeeded"
    assert [path.read_text() for path in logs.glob("*/attempt-1/*.rank-0.log")] == ["hello\n"]


def test_in_an_image_a_role_is_a_host_name(me):
    run = "getent hosts learner actor actor-1 | cut -d ' ' -f 1; getent hosts $HOSTNAME"
    roles = [{"name": "learner"}, {"name": "actor", "replicas": 2}]
    job = me.launch(run=run, image="small", roles=roles, resources={"cpu": 4})
    assert story(job.await_end()) == ["succeeded", "none"]
    pods = ("learner-0", "actor-0", "actor-1")
    said = [job.run("logs", "--pod", pod).stdout.split() for pod in pods]
    addresses = [words[3] for words in said]
    assert len(set(addresses)) == 3
    assert [words[:3] for words in said] == [addresses] * 3


def test_a_box_in_an_image_is_visited_inside_it_and_its_outputs_outlive_it(me, home):
    box = me.launch(kind="box", image="small", outputs="/out")
    assert box.run("exec", "--", "test", "-e", "/usr/bin/python3", check=False).returncode == 1
    (home / "note").write_text("kept")
    me.run("cp", "note", f"{box.id}:/out")
    box.run("down")
    me.await_empty_queue()
    assert (home / box.run("pull").stdout.strip() / "note").read_text() == "kept"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"image": "./empty.sif"}, "the image exited with code 255"),
        ({"image": "small", "volumes": ["/no/such/place:/data"]}, "/no/such/place"),
        ({"image": "small"}, "python3 is not in the image"),
    ],
    ids=["image", "volume", "program"],
)
def test_what_cannot_be_entered_is_a_failed_launch(me, home, keys, said):
    (home / "empty.sif").touch()
    status = me.submit(["python3"], launch=keys).await_end()
    assert story(status) == ["failed", "launch-failed"]
    assert said in status["attempts"][0]["detail"]
