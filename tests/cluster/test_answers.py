"""The parsers read this cluster's real answers.

With RECORD_ANSWERS=1 the answers are also kept, as fixtures for tests/adapters/slurm.
"""

import os
import re

from dunscaith_slurm import site, tables
from tests.adapters.slurm.answers import DIRECTORY, NAME, check_answers
from tests.cluster.handle import wait_for


def test_the_answers_about_five_jobs(cluster, home):
    def sbatch(number, script, *options):
        terms = ("--parsable", f"--job-name={NAME}-{number}", f"--output={number}.log", *options)
        return cluster.run("sbatch", *terms, f"--wrap={script}").stdout.strip()

    def ask(*argv):
        return cluster.run(*argv, env={"SLURM_TIME_FORMAT": "%s"}).stdout

    jobs = [
        sbatch(1, "true", "--hold"),
        sbatch(2, "true", "--time=100:00:00"),
        sbatch(3, "touch 3; sleep 600", "--nodes=2", "--nodelist=n1,n2"),
        sbatch(4, "touch 4; sleep 600", "--nodelist=n2"),
        sbatch(5, "touch 5; sleep 600", "--nodelist=n3", "--no-requeue"),
    ]
    wait_for(lambda: all((home / name).exists() for name in "345"))
    cluster.admin("scancel", jobs[3])
    cluster.run("srun", "--partition=urgent", "--nodelist=n3", "--exclusive", "true")
    chosen = f"--jobs={','.join(jobs)}"
    sacct = ("sacct", "--parsable2", "--duplicates", f"--format={tables.ACCOUNTS_FORMAT}", chosen)
    squeue = ("squeue", "--states=all", "-O", tables.QUEUE_FORMAT, chosen)
    # The accounts can have a job's end before its start, and its name comes with the start.
    for row in (rf"CANCELLED by.*{NAME}-4", rf"PREEMPTED.*{NAME}-5"):
        wait_for(lambda row=row: re.search(row, ask(*sacct)), row)
    wait_for(lambda: "COMPLETING" not in ask(*squeue))
    answers = {
        "squeue": ask(*squeue),
        "sacct": ask(*sacct),
        "sinfo": ask("sinfo", "--all", "-hN", f"--format={site.NODES_FORMAT}"),
        "config": ask("scontrol", "show", "config"),
        "partitions": ask("scontrol", "--all", "--oneliner", "show", "partition"),
        "logs": (home / "4.log").read_text() + (home / "5.log").read_text(),
    }
    check_answers(answers)
    if os.environ.get("RECORD_ANSWERS"):
        directory = DIRECTORY / ask("sinfo", "--version").split()[-1]
        directory.mkdir(exist_ok=True)
        for name, text in answers.items():
            (directory / f"{name}.txt").write_text(text)
