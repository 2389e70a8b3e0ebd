"""A step of a preparation or a clean-up as the supervisor sees it: srun, and each node's answer."""

import json
from types import SimpleNamespace

from dunscaith.node.protocol import ANSWER
from tests.simulation.execution import job_of


class Preparation:
    def __init__(self, history, run, options, config, heard):
        self.history, self.world, self.run, self.heard = history, history.world, run, heard
        self.name, self.nodes = options["--job-name"], options["--nodelist"].split(",")
        self.job_id = job_of(config)
        self.stdin = SimpleNamespace(close=self.kill)
        # The nodes that have not answered, and those on which it has succeeded.
        self._awaited, self.done = set(self.nodes), set()
        history.guarantees.on_preparation(self)
        run.preparations.append(self)
        if not self._awaited <= {*run.nodes}:  # srun refuses a node that Slurm has taken out
            run.befall("launch-failed")
            self.kill()
        for node in self.nodes:
            self._begin(node)

    def is_alive(self):
        return bool(self._awaited)

    def kill(self):
        self._awaited.clear()

    def wait(self):
        return 0

    def give_up_on(self, node):
        if node in self._awaited:
            self._awaited.remove(node)
            self.heard(f"srun: error: Node failure on {node}\n".encode())

    def _begin(self, node):
        seconds = 0.5 if self.history.calm else self.world.random.choice(self.history.lengths)
        self.world.after(seconds, self._answer, node)
        self.history.ambush(seconds)

    def _answer(self, node):
        if node not in self._awaited or node in self.run.dead_nodes:
            return
        fails = self.run.state != "RUNNING" or (not self.history.calm and self.world.chance(0.15))
        self.world.note(f"{self.name} {'fails' if fails else 'succeeds'} on {node}")
        if fails:
            self.run.befall("launch-failed")
        else:
            self.done.add(node)
        answer = [node, "failed", "exited with code 1"] if fails else [node, "done", ""]
        self._say(*answer)
        self._awaited.remove(node)

    def _say(self, *answer):
        self.heard(f"{ANSWER}{json.dumps(answer)}\n".encode())


class CleanUp(Preparation):
    """It waits on each node until the supervisor closes its input, and then ends at once."""

    def __init__(self, *terms):
        super().__init__(*terms)
        self.stdin = SimpleNamespace(close=self._leave)

    def _begin(self, node):
        self.world.after(0.1, self._answer, node)

    def _answer(self, node):
        if node in self._awaited - self.run.dead_nodes:
            self._say(node, "waiting", "")

    def _leave(self):
        for node in sorted(self._awaited - self.run.dead_nodes):
            self._say(node, "done", "")
            self._awaited.remove(node)
