"""Aims a history at one kind of fault, so that a few seeds show what would take thousands."""

from dataclasses import dataclass, field

from tests.simulation.experiment import Experiment


def rules(**actions_by_cause):
    return [
        {"on": [cause.replace("_", "-")], "action": action, "budget": 2}
        for cause, action in actions_by_cause.items()
    ]


@dataclass
class Aim:
    faults: str = ""
    fates: str = ""
    terms: dict = field(default_factory=dict)
    history: dict = field(default_factory=dict)
    slurm: dict = field(default_factory=dict)
    # Of an experiment.
    shape: str = ""
    packed: bool = False
    # By second: the faults that come in place of those by chance.
    timeline: dict = field(default_factory=dict)

    def tune(self, history):
        """No chance but the aimed faults, unless the case asks for more."""
        plain = {"unattended": False, "mixed": False, "neighbour": None, "crash_rate": 0}
        plain |= {"cgroups": True, "experiment": None, "updates": False}
        rates = {"fault_rate": 0.01 * bool(self.faults), "ambush_rate": 0.8}
        vars(history).update(plain | rates | self.history)
        plain = {"ttl": False, "replicas": False, "warns": False, "notifies": False}
        plain |= {"uploads": False, "stalls": False, "prepares": False, "is_script": False}
        vars(history.terms).update(plain | self.terms)
        history.slurm.flakiness, history.slurm.rule, history.disk.lying = 0, None, 0.2
        vars(history.slurm).update(self.slurm)
        if self.shape:
            history.experiment = Experiment(history)
            history.experiment.shape = self.shape
        if self.packed:
            history.pack()
            history.experiment.shape = self.shape or "sweep"
            history.slurm.rule = self.slurm.get("rule")
        for second, name in self.timeline.items():
            history.world.after(second, getattr(history.faults, name))
        history.fates = self.fates.split() or ["success", "crash"]
        history.kinds = [getattr(history.faults, name) for name in self.faults.split()] or [bool]


TAKES_OVER = {"rules": rules(node_lost="restart"), "spares": 2, "nodes": 2}
LASTING = {"lengths": [70], "whiles": [30], "fault_rate": 0.003}
