"""An imported script gets what sbatch gives it, and runs."""

import re

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import story
from tests.cluster.test_causes import preempt

FIELDS = ("NumNodes", "NumCPUs", "TimeLimit", "TimeMin", "Partition", "MinMemoryNode")
SPELLINGS = [
    "-N2 -t 90 -p spot --mem=1000",
    "-N 2 -n4 -c2 -t10:30 --mem 1g",
    "--nodes 3 --ntasks-per-node=2 --time=1:02:03 --gres=gpu:2 --mem=524288K",
    '--nodes=1 --nodes=2 --part="spot,grace" --time=1-2 --mem=1GB  # --mem=2G',
    "--ntasks=4 --ntasks-per-node=2 --gpus-per-task=1 -t 1-2:03 --time-min=30 --mem=0",
    "-N2 -G h100:4 --cpus-per-t 3 --time 1-02:03:04 --mem=300M",
    "--gpus-per-node=h100:1 -sc4 -t5 --mem-per-cpu=100\n\n# a comment\n#SBATCH -N3\n:\n#SBATCH -N1",
]
RENDEZVOUS = """\
#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=1 -c 2 -t 10 -p grace -o logs/%j.out --signal=USR1@30
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
first_ip=$(srun -N1 -n1 -w "${{hosts[0]}}" hostname -I)
export MASTER_PORT=1 OMP_NUM_THREADS=1
WORKERS=2
START="{launcher} --nnodes $SLURM_NNODES --nproc_per_node $WORKERS --node_rank \\$SLURM_NODEID \\
  --rdzv_backend c10d --rdzv_id $RANDOM --rdzv_endpoint $first_ip:$MASTER_PORT"
srun bash -c "$START {script}" &
wait
"""
# Behind bash a node's workers share one log, and torchrun's are unbuffered, so a line is one write.
SUM = """\
import sys, torch, torch.distributed as group
group.init_process_group("gloo")
group.all_reduce(total := torch.tensor(group.get_rank()))
sys.stdout.write(f"the ranks add up to {int(total)}\\n")
group.barrier()
group.destroy_process_group()
"""


def submit_imported(me, script, *flags):
    (me.home / "job.sbatch").write_text(script)
    imported = me.run("import", "job.sbatch")
    assert "EDIT" not in imported.stderr
    return me.job(me.run("submit", "-", *flags, input=imported.stdout).stdout)


def asked(cluster, slurm_id):
    shown = cluster.run("scontrol", "show", "job", slurm_id).stdout
    fields = dict(re.findall(r"(\S+?)=(\S*)", shown))
    fields["NumNodes"] = fields["NumNodes"].partition("-")[0]
    # Slurm shows GPUs as they were asked for, and without accounting for them has no total.
    counts = {"Job": 1, "Node": int(fields["NumNodes"]), "Task": int(fields["NumTasks"])}
    gpus = [
        (found[1], int(found[2]) * count)
        for each, count in counts.items()
        if (found := re.search(r"gpu(?::(\w+))?[:=](\d+)", fields.get(f"TresPer{each}", "")))
    ]
    return {name: fields.get(name) for name in (*FIELDS, "MinMemoryCPU")} | {"GPUs": gpus}


def test_each_spelling_asks_for_what_sbatch_does(me, cluster):
    theirs, ours = {}, {}
    for spelling in SPELLINGS:
        job = submit_imported(me, f"#!/bin/bash\n#SBATCH -b now+1hour {spelling}\nsrun true\n")
        held = cluster.run("sbatch", "--hold", "--parsable", "job.sbatch").stdout.strip()
        theirs[spelling], ours[spelling] = asked(cluster, held), asked(cluster, job.slurm_id)
    assert ours == theirs


@pytest.mark.parametrize(
    ("launcher", "script"),
    [
        ("torchrun", "sum.py"),
        ("torchrun", "$HOME/sum.py"),
        ("python -m torch.distributed.launch", "sum.py"),
    ],
    ids=["direct", "through bash", "the old module"],
)
def test_a_hand_made_rendezvous_is_replaced(me, home, launcher, script):
    (home / "sum.py").write_text(SUM)
    job = submit_imported(me, RENDEZVOUS.format(launcher=launcher, script=script))
    assert story(job.await_end(300)) == ["succeeded", "none"]
    assert job.run("logs").stdout.count("the ranks add up to 6") == 4
    assert list(home.glob("logs/job-*/attempt-1/*.log"))


def test_workers_behind_bash_get_the_stop_signal(me, cluster):
    # Without cgroups Slurm's own SIGTERM comes first, and a worker must outlast it to get ours.
    job = submit_imported(
        me, RENDEZVOUS.format(launcher="torchrun", script="$HOME/trainer.py save:7")
    )
    assert job.record.job.parts[0].command[0] == "bash"
    wait_for(lambda: len(job.marks(1, "started")) == 4, "four workers", 120)
    preempt(cluster)
    assert story(job.await_end())[1].startswith("preempted")
    assert [job.stop_signals(1, rank)[:1] for rank in range(4)] == [["SIGUSR1"]] * 4


def test_each_member_of_an_array_has_its_value_and_each_task_its_gpu(me, home):
    script = """#!/bin/bash
#SBATCH --array=0,2 -n2 --gpus-per-task=1 -t 5
rates=(0.1 0.2 "0.3 or so")
srun bash -c 'echo "$1 $CUDA_VISIBLE_DEVICES" >>$HOME/seen' - "${rates[$SLURM_ARRAY_TASK_ID]}"
"""
    me.run("wait", submit_imported(me, script).id)
    seen = sorted(line.rpartition(" ") for line in (home / "seen").read_text().splitlines())
    assert [rate for rate, _, _ in seen] == ["0.1"] * 2 + ["0.3 or so"] * 2
    assert all(gpus.isdigit() for _, _, gpus in seen)


def test_behind_bash_added_arguments_arrive_and_status_shows_the_workers_error(me, home):
    (home / "fit.py").write_text("import sys\nraise KeyError(sys.argv[1:])")
    job = submit_imported(me, "#!/bin/bash\nsrun torchrun $HOME/fit.py a\n", "--", "b c")
    failure = job.await_end(180)["attempts"][0]["failure"]
    assert failure["lastLines"][-1] == "KeyError: ['a', 'b c']"
