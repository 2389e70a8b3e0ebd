"""How each launcher submits the trainer, and what it says of the job afterwards."""

import json
import re


class Dunscaith:
    def __init__(self, *preload, script="trainer.py"):
        self.script = script
        self.flags = [
            f"--set=extensions.resilience.preload.{at}={name}" for at, name in enumerate(preload)
        ]

    def submit(self, cluster, home, partition, minutes):
        text = (home / "job.yaml").read_text().replace("trainer.py", self.script)
        text = text.replace("30m", f"{minutes}m").replace("batch", partition)
        return cluster.run("dunscaith", "submit", "-", *self.flags, input=text).stdout.strip()

    def says(self, cluster, job):
        status = json.loads(cluster.run("dunscaith", "status", "--json", job).stdout)
        first, *later = status["attempts"]
        hung = " (hung, rank 1)" if "waited for rank 1" in first["detail"] else ""
        starts = "".join(f", then {each['start']}" for each in later if each["start"])
        return f"{first['cause']}{hung}{starts}"


class Submitit:
    def submit(self, cluster, home, partition, minutes):
        return cluster.run("python", "with_submitit.py", partition, minutes).stdout.strip()

    def says(self, cluster, job):
        code = f"import submitit; print(submitit.SlurmJob('submitit-logs', '{job}').state)"
        return cluster.run("python", "-c", code).stdout.strip()


class TorchX:
    def submit(self, cluster, home, partition, minutes):
        scheduler = ("-s", "slurm", "-cfg", f"partition={partition},time={minutes}")
        shape = ("-j", "2x1", "--cpu", 1, "--memMB", 2048, "--max_retries", 20)
        argv = ("torchx", "run", *scheduler, "dist.ddp", *shape, "--script", "peer_trainer.py")
        return cluster.run(*argv).stdout.strip()

    def says(self, cluster, job):
        answer = cluster.run("torchx", "status", job, check=False)
        state = re.search(r"State: (\w+)", answer.stdout + answer.stderr)
        return state[1] if state else "error"


class Script:
    def __init__(self, name):
        self.name = name

    def submit(self, cluster, home, partition, minutes):
        options = ("--parsable", f"--partition={partition}", f"--time={minutes}")
        return cluster.run("sbatch", *options, self.name).stdout.strip()

    def says(self, cluster, job):
        return cluster.run("sacct", "-nPX", "-j", job, "-o", "State").stdout.split()[0]


LAUNCHERS = {
    "warm": Dunscaith("torch", "torch._dynamo", "transformers.trainer"),
    "cold": Dunscaith(),
    "Lightning": Dunscaith(script="lightning_trainer.py"),
    "ft_launcher": Script("ft_launcher.sbatch"),
    "submitit": Submitit(),
    "TorchX": TorchX(),
    "script": Script("by_hand.sbatch"),
}
