"""A history's job, and what its rules mean, worked out here and not by the code under test."""

from dunscaith.records.job import ResolvedJob
from dunscaith.spec.words import Action, Cause
from tests.simulation.slurm import KILL_WAIT
from tests.simulation.world import EPOCH

NODE_TIMEOUT = 20
STALL_AFTER = 15
RETRIES = ("restart", "requeue", "resubmit")
ACTIONS = (*map(str, Action), *RETRIES, "resubmit")
COMMON = ("non-zero-exit", "out-of-memory", "launch-failed", "node-lost", "preempted", "time-limit")
# The causes that can strike when no supervisor runs.
UNSUPERVISED = {"node-lost", "cancelled", "unknown", "preempted", "launch-failed", "time-limit"}


def _without(rule, cause):
    return rule | {"on": [each for each in rule["on"] if each != cause]}


class Terms:
    def __init__(self, world):
        random, chance = world.random, world.chance
        causes, self.rules = random.sample(list(map(str, Cause)), len(Cause)), []
        if chance(0.6):  # so that the job lives through several attempts
            causes.sort(key=lambda cause: cause not in COMMON)
        for _ in range(random.choice([1, 2, 2, 3, 3, 4])):
            on, causes, action = causes[:3], causes[3:], random.choice(ACTIONS)
            more = {"budget": random.randint(1, 3)} if action in RETRIES else {}
            more |= {"for": "2m"} if action == "hold" and chance(0.5) else {}
            self.rules.append({"on": on, "action": action, **more})
        self.notifies, self.uploads = chance(0.2), chance(0.2)
        self.stalls, self.warns = chance(0.2), chance(0.3)
        self.nodes, self.spares = random.choice([1, 2]), random.choice([0, 0, 1])
        self.ttl, self.replicas = chance(0.1), chance(0.06)
        # A stop can last longer than a lease.
        self.grace = random.choice([20, 50])
        self.prepares, self.is_script = chance(0.15), False
        if chance(0.1):
            self.rules.insert(0, {"on": ["node-lost"], "action": "restart", "budget": 3})
            self.rules[1:] = (_without(each, "node-lost") for each in self.rules[1:])
            self.spares = random.choice([1, 2])

    def rule_for(self, cause):
        return next((i for i, rule in enumerate(self.rules) if cause in rule["on"]), None)

    def action_for(self, cause):
        position = self.rule_for(cause)
        return None if position is None else self.rules[position]["action"]

    @property
    def leased(self):
        return self.action_for("node-lost") not in (None, "escalate")

    @property
    def takes_over(self):
        return self.action_for("node-lost") == "restart" and self.spares > 0

    @property
    def requeueable(self):
        return any(each["action"] == "requeue" or "requeued" in each["on"] for each in self.rules)

    @property
    def needs_no_cron(self):
        return any(UNSUPERVISED.intersection(rule["on"]) for rule in self.rules)

    def job(self, job_id, **more):
        resilience = {"spareNodes": self.spares, "nodeTimeout": f"{NODE_TIMEOUT}s"}
        resilience |= {"notify": {"command": ["tell"]}} if self.notifies else {}
        resilience |= {"stallAfter": f"{STALL_AFTER}s"} if self.stalls else {}
        resilience |= {"grace": f"{self.grace}s"} if self.warns else {}
        job = {"id": job_id, "name": "x", "created": EPOCH, "command": ["x"], "workDir": "/"}
        job |= {"adapter": "slurm", "cluster": "test", "options": {}, "python": "python"}
        job |= {"nodes": self.nodes, "timeLimit": "1m" if self.warns else "0s", "launch": {}}
        job |= {"rules": self.rules, "resilience": resilience, "killWait": KILL_WAIT}
        job |= {"upload": {"url": "s3://bucket"} if self.uploads else None, "secretNames": ["S"]}
        job |= {"launch": {"prepareJob": ["x"], "prepareNode": ["x"]}} if self.prepares else {}
        job["launch"] |= {"launcher": "batch"} if self.is_script else {}
        return ResolvedJob.model_validate(job | {"ttl": "3m" if self.ttl else None} | more)

    def __str__(self):
        return str(vars(self))
