"""A step of prepareJob or prepareNode as the supervisor sees it: srun, and each node's answer."""

import json
from types import SimpleNamespace

from dunscaith.node.protocol import ANSWER


class Preparation:
    def __init__(self, history, run, options, heard):
        self.history, self.world, self.run, self.heard = history, history.world, run, heard
        self.name, self.nodes = options["--job-name"], options["--nodelist"].split(",")
        self.job_id = run.job.request.token.partition("-")[0]
        self.stdin = SimpleNamespace(close=self.kill)
        # The nodes that have not answered, and those on which it has succeeded.
        self._awaited, self.done = set(self.nodes), set()
        history.guarantees.on_preparation(self)
        run.preparations.append(self)
        if not self._awaited <= {*run.nodes}:  # srun refuses a node that Slurm has taken out
            run.befall("launch-failed")
            self.kill()
        for node in self.nodes:
            seconds = 0.5 if history.calm else self.world.random.choice(history.lengths)
            self.world.after(seconds, self._answer, node)
            history.ambush(seconds)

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
        self.heard(f"{ANSWER}{json.dumps(answer)}\n".encode())
        self._awaited.remove(node)
