"""An imported script gets what sbatch gives it, and runs."""

import re

import pytest

from tests.cluster.researcher import story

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
PLAIN = """\
#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=1 -c 2 -t 10 -o logs/%j.out
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export OMP_NUM_THREADS=1
WORKERS=2
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node $WORKERS \\
  --rdzv_backend c10d --rdzv_id $RANDOM --rdzv_endpoint $MASTER_ADDR:1 trainer.py done
"""


def submit_imported(me, script):
    (me.home / "job.sbatch").write_text(script)
    return me.job(me.run("submit", "-", input=me.run("import", "job.sbatch").stdout).stdout)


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


@pytest.mark.parametrize("way", ["submitted", "imported"])
def test_each_spelling_asks_for_what_sbatch_does(me, cluster, way):
    theirs, ours = {}, {}
    for spelling in SPELLINGS:
        lines = f"#SBATCH -b now+1hour {spelling}\ntorchrun --nproc-per-node=1 train.py"
        is_imported = way == "imported"
        job = (
            submit_imported(me, f"#!/bin/bash\n{lines}") if is_imported else me.submit_script(lines)
        )
        held = cluster.run("sbatch", "--hold", "--parsable", "job.sbatch").stdout.strip()
        theirs[spelling], ours[spelling] = asked(cluster, held), asked(cluster, job.slurm_id)
    assert ours == theirs


def test_a_plain_script_gains_a_log_for_each_rank(me, home):
    job = submit_imported(me, PLAIN)
    assert story(job.await_end(300)) == ["succeeded", "none"]
    assert len(list(home.glob("logs/job.sbatch-*/attempt-1/*.rank-*.log"))) == 4


def test_any_other_runs_from_its_own_file(me, home):
    lines = ("#SBATCH --array=0,2 -n2", "rates=(a b c)", "srun echo ${rates[$SLURM_ARRAY_TASK_ID]}")
    me.run("wait", submit_imported(me, "\n".join(["#!/bin/bash", *lines])).id)
    assert [path.read_text() for path in sorted(home.glob("slurm-*.out"))] == ["a\na\n", "c\nc\n"]
