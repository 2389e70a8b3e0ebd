"""One attempt as it really goes: srun, a real shim on each node, and the command's processes."""

import json
import math
import signal
from types import SimpleNamespace

from dunscaith.node.failure import NotStartedError
from dunscaith.node.heartbeat import Heartbeat
from dunscaith.node.hooks import Listener
from dunscaith.node.main import run_task
from dunscaith.node.protocol import Place
from dunscaith.node.stop_sequence import Kind
from dunscaith.node.task import Task
from tests.simulation.machine import Event, Machine
from tests.simulation.slurm import KILL_WAIT
from tests.simulation.succession import start_successor
from tests.simulation.world import current

FATES = ("success", "crash", "crash", "out-of-memory", "no-program")
HANGS = ("hang", "hung-prolog", "hung-check")
CAUSES = {
    "success": "success",
    "crash": "non-zero-exit",
    "hang": "non-zero-exit",
    "out-of-memory": "out-of-memory",
    **dict.fromkeys(("no-program", "hung-prolog", "hung-check"), "launch-failed"),
}


def job_of(config):
    """Return the id of the job in whose record a shim's config lies."""
    return config.partition("/jobs/")[2].partition("/")[0]


class Execution:
    """It is also what the supervisor holds as srun's process."""

    task_class = Task

    def __init__(self, history, run, options, config, heard):
        self.supervisor, self.outlasts = current(), "--no-kill" in options
        self.history, self.world, self.run, self.heard = history, history.world, run, heard
        self.nodes, self.config = options["--nodelist"].split(","), config
        self.name, self.job_id = options["--job-name"], job_of(config)
        self.attempt = int(self.name.rpartition("-")[2])
        self.fate, self.seconds = history.draw_fate()
        self.culprit = self.world.random.choice(self.nodes)
        self.launched_at, self.exited = self.world.time, False
        # When its fate befell it, when a process first got a stop signal, and when one started.
        self.met_at = self.signalled_at = self.started_at = None
        self.warned = False
        # When a shim was first asked to stop. Its process has the signal only in its turn.
        self.asked_at = math.inf
        self.programs = {node: self.make_program(node) for node in self.nodes}
        self.shims, self._awaited = {}, set(self.nodes)
        for each in {id(each): each for each in (run, getattr(run, "pack", run))}.values():
            each.executions.append(self)
        history.guarantees.on_launch(self)
        if run.state != "RUNNING":
            self.exited = True
            return
        for rank, node in enumerate(self.nodes):
            if self.fate == "hung-prolog" and node == self.culprit:
                self.meet()
            elif node not in run.dead_nodes:
                self._start_shim(rank, node)

    def make_program(self, node):
        return Program(self, node)

    @property
    def alive(self):
        return any(program.alive for program in self.programs.values())

    @property
    def completed_at(self):
        """When the last process exited 0, if all did so without being told to stop."""
        times = [program.finished_at for program in self.programs.values()]
        return None if None in times else max(times)

    # As the supervisor sees srun

    def poll(self):
        return 0 if self.exited else None

    def terminate(self):
        self.kill()

    def kill(self):
        if not self.exited:
            self.exited = True
            self.sigkill([self.supervisor.node] if self.supervisor.cut_off else None)

    def wait(self):
        return 0

    # What Slurm and the faults do to it

    def sigterm(self):
        for node, shim in self.shims.items():
            if node not in self.run.dead_nodes and shim.alive:
                self.signalled_at = (
                    self.world.time if self.signalled_at is None else self.signalled_at
                )
                if not shim.machine:
                    self.sigkill([node])
                elif self.history.slurm.cgroups or not self.programs[node].alive:
                    shim.machine.terminate(signal.SIGTERM)
                else:  # Slurm signals the worker itself, and the shim only later
                    self.programs[node].save_and_exit()
                    lag = self.world.random.choice([0.01, 0.5, 2])
                    self.world.after(lag, shim.machine.terminate, signal.SIGTERM)

    def sigkill(self, nodes=None):
        """By default on the nodes that Slurm can reach."""
        for node in sorted({*self.nodes} - self.run.dead_nodes) if nodes is None else nodes:
            if node in self.programs:
                self.programs[node].exit(137)
                self.world.kill(self.shims.get(node))
                if node not in self.shims:
                    self._gone(node)

    def lose(self, node, cut):
        """The node is powered off, or is cut off and runs on."""
        if node in self.nodes and self.programs[node].alive:
            self.fail_peers(node)
        if not cut:
            self.sigkill([node])

    def give_up_on(self, node):
        """Slurm has taken the node out, and kills a step that spans it unless that outlasts it."""
        if node in self.nodes and not self.exited:
            self.heard(f"srun: error: Node failure on {node}\n".encode())
            self._gone(node)
            self.sigkill([] if self.outlasts else None)

    def fail_peers(self, node):
        """The others hang, or die of the broken connection."""
        for other in self.programs.values():
            if other.node != node and other.alive and self.world.chance(0.5):
                self.world.after(1, other.exit, 1, "RuntimeError: Connection closed by peer")

    # Its own course

    def started(self):
        if self.started_at is None:
            self.started_at = self.world.time
            self.history.guarantees.on_start(self)
        if all(program.alive for program in self.programs.values()):
            self.world.after(self.seconds, self._play)
            self.history.ambush(self.seconds)

    def meet(self):
        self.met_at = self.world.time
        self.world.note(f"attempt {self.attempt}: {self.fate} on {self.culprit}")
        if self.fate in HANGS:
            self.history.guarantees.on_hang(self)

    def _play(self):
        programs = self.programs.values()
        whole = all(each.alive for each in programs) and not self.run.dead_nodes & {*self.nodes}
        if self.signalled_at is not None or not whole:
            return
        self.meet()
        culprit = self.programs[self.culprit]
        if self.fate == "success":
            for program in programs:
                lag = 0 if program is culprit else self.world.random.choice(self.history.lags)
                self.world.after(lag, program.finish)
        elif self.fate != "hang":
            if self.fate == "out-of-memory":
                self.run.out_of_memory.append(self.attempt)
                self.heard(b"task 0: Out Of Memory\n")
            culprit.exit(137 if self.fate == "out-of-memory" else 3)
            self.fail_peers(self.culprit)
            self.history.guarantees.on_failure(self)

    def _start_shim(self, rank, node):
        def shim():
            if (text := self.history.disk.get_if_there(self.config)) is None:
                return
            config, machine = json.loads(text), Machine(self.run.network, node)
            place = Place(config, node, rank, rank, 0)
            task = self.task_class(config, place, self.programs[node], machine)
            self.programs[node].ends = config["ends"]
            code = run_task(Heartbeat(task, self.supervisor.node))
            current().code = code or 0
            if code is None:
                current().cut_off = node in self.run.dead_nodes
                if task.is_heir:
                    start_successor(self.history, self.run, node, self.attempt)
                self.history.rescue(self.run)

        self.shims[node] = process = self.history.spawn("shim", shim)
        process.on_exit = lambda: self._shim_exited(node)

    def _shim_exited(self, node):
        if node in self.run.dead_nodes:
            return
        if self.shims[node].code and not self.shims[node].killed:
            self.world.after(0.1, self.sigterm)
            self.world.after(KILL_WAIT, self.sigkill)
        self._gone(node)

    def _gone(self, node):
        self._awaited.discard(node)
        if not self._awaited and not self.exited:
            self.exited = True
            self.supervisor.machine.wake_up()
        self.history.slurm.on_step_change(getattr(self.run, "pack", self.run))


class Program:
    """Stands for `node.program.Program`: the command's process on one node."""

    port = server_port = 1
    meter = SimpleNamespace(reading=None)

    def __init__(self, execution, node):
        self.hooks = Listener({})
        self.execution, self.node, self.world = execution, node, execution.world
        self.disk, self.ends = execution.history.disk, None
        self.alive = self.saving = False
        self.code, self.text, self._exited = None, "", Event(self.world)
        # When it exited 0 of its own accord, when it died, and when its report reached the root.
        self.finished_at = self.died_at = self.reported_at = None
        self._printed = 0

    def _has(self, fate):
        return (self.execution.fate, self.execution.culprit) == (fate, self.node)

    def finish(self):
        if self.alive and not self.saving:
            self.finished_at = self.world.time
            self.exit(0)

    def exit(self, code, text=""):
        if self.alive:
            self.alive, self.code, self.text, self.died_at = False, code, text, self.world.time
        if self.code is not None or code == 137:
            self._exited.set()

    def open(self):
        return not self.disk.sick

    def prepare(self):
        if self._has("hung-check"):
            self.execution.meet()
            self._exited.wait()
            raise NotStartedError("healthCheck exited with code -9", "unhealthy")

    def start(self, masters):
        if self._has("no-program"):
            self.execution.meet()
            raise NotStartedError("x cannot be run")
        self.alive = True
        self._exited.clear()
        self.execution.started()

    def wait(self):
        self._exited.wait()
        return self.code

    def messages(self):
        return iter(())

    def create_stop_file(self):
        self.execution.asked_at = min(self.execution.asked_at, self.world.time)
        return True

    def drain(self):
        pass

    def run_exit_trap(self, code):
        pass

    def copy_redirected_output(self, code):
        pass

    def kinds(self, number, workers, search):
        return [Kind.MAY_SAVE] * self.alive

    def stop(self, number, workers, search, turns=None):
        execution = self.execution
        if execution.signalled_at is None:
            execution.signalled_at = self.world.time
            execution.warned = execution.run.is_near_limit and search and self.alive
            execution.history.ambush(2)
        if search:
            self.save_and_exit()

    def save_and_exit(self):
        if self.alive and not self.saving:
            self.saving = True
            seconds = self.world.random.choice([0, 1, 8, 8, 600])
            self.world.after(seconds, self.exit, self.execution.history.stopped_code)

    def signal_all(self, number):
        if number == signal.SIGKILL:
            self.exit(137)

    def end(self):
        self.exit(137)

    def dump_stacks(self, number, workers, search):
        pass

    def is_out_of_memory(self):
        return False

    def tail(self, log):
        return self.text

    def size(self, logs):
        hangs = self.execution.met_at is not None and self.execution.fate in HANGS
        self._printed += self.alive and not hangs and not self.disk.sick
        return self._printed

    def save(self, report):
        saved = self.disk.put(
            f"{self.ends}/task-{report['task']}.json", json.dumps(report).encode()
        )
        if saved and self.reported_at is None:
            self.reported_at = self.world.time
        return saved
