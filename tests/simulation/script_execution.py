"""One attempt of a batch job: the real shims of the script and of the monitors, and one step.

The script is `srun --kill-on-bad-exit PROGRAM`. Its tasks are `Execution`'s programs.
"""

import json
import signal

from dunscaith.node.batch.tasks import MonitorTask, ScriptTask
from dunscaith.node.failure import NotStartedError, read_failure
from dunscaith.node.heartbeat import Heartbeat
from dunscaith.node.main import run_task
from dunscaith.node.protocol import Place
from tests.simulation.execution import Execution, Program
from tests.simulation.machine import Event, Machine
from tests.simulation.world import current, require


class StepTask(Program):
    """Stands for `node.batch.monitor.Monitor`, and for the task that the script has on its node."""

    def __init__(self, execution, node):
        super().__init__(execution, node)
        self.is_listening, self._killed = False, Event(self.world)
        # Its exit has reached srun.
        self.is_heard = False

    def prepare(self):
        super().prepare()
        self.is_listening = True

    def start(self, masters):
        pass

    def launch(self):
        if self.is_listening and self.node not in self.execution.run.dead_nodes:
            super().start(())
        else:
            self.code = 1

    def exit(self, code, text=""):
        was_alive = self.alive
        super().exit(code, text)
        if was_alive:
            self.world.after(0, self.execution.on_task_exit, self)

    def wait(self):
        self._killed.wait()
        return 0

    def signal_all(self, number):
        super().signal_all(number)
        if number == signal.SIGKILL:
            self._killed.set()

    def end(self):
        self.is_listening = False
        super().end()

    def has_script_reported(self):
        return self.disk.get_if_there(f"{self.ends}/task-0.json") is not None

    def shield(self):
        pass

    def release(self):
        pass

    def release_failed(self, count):
        pass


class Script(Program):
    """Stands for `node.batch.script.ScriptProgram`. It is also what the supervisor holds."""

    def __init__(self, history, run, config):
        super().__init__(run.executions[-1], current().node)
        self.history, self.run, self.supervisor = history, run, current()
        self.is_held, self.blamed = False, None
        run.scripts.append(self)
        self.shim = history.spawn("shim", lambda: self._run_shim(config))
        self.shim.on_exit = self._shim_exited

    def end_with_batch_step(self):
        self.exit(137)
        self.kill()

    def _run_shim(self, path):
        if (text := self.disk.get_if_there(path)) is None:
            return
        config, machine = json.loads(text), Machine(self.run.network, self.node)
        self.ends = config["ends"]
        task = ScriptTask(config, Place(config, self.node, 0, 0, 1), self, machine)
        current().code = run_task(Heartbeat(task, self.node)) or 0

    def _shim_exited(self):
        if self.supervisor.alive:
            self.supervisor.machine.wake_up()
        if self.node not in self.run.dead_nodes:
            self.history.slurm.on_step_change(self.run)

    def poll(self):
        return None if self.shim.alive else 0

    def terminate(self):
        self.kill()

    def kill(self):
        self.world.kill(self.shim)

    def wait(self):
        return super().wait() if current() is self.shim else 0

    def prepare(self):
        pass

    def start(self, masters):
        self.execution = execution = self.run.executions[-1]
        execution.script = self
        if execution.fate == "no-program":
            execution.meet()
            raise NotStartedError("x cannot be run")
        self.alive = True
        self._exited.clear()
        for task in execution.programs.values():
            task.launch()
        for task in [each for each in execution.programs.values() if each.code is not None]:
            execution.on_task_exit(task)

    def leave_if_step_is_over(self):
        """srun waits for ever for a node that it cannot reach."""
        tasks = self.execution.programs.values()
        if any(each.alive or not each.is_heard for each in tasks):
            return
        if self.is_held:
            self.exit(128 + signal.SIGTERM)
        elif all(each.finished_at is not None for each in tasks):
            self.finish()
        else:
            self.exit(max(each.code for each in tasks))

    def kinds(self, number, workers, search):
        return []

    def stop(self, number, workers, search, sequence):
        sequence.set_remaining(self, ())
        while sequence.spares_script and self.alive:
            self.world.sleep(0.5)
        self.is_held = True

    def step_failure(self):
        if task := self.blamed:
            return read_failure(task.node, "", 0, task.code, "", "log", task.text)
        return None

    def is_out_of_memory(self):
        return self.execution.fate == "out-of-memory" and self.execution.met_at is not None

    def size(self, logs):
        return 0


class ScriptExecution(Execution):
    task_class, script = MonitorTask, None

    def make_program(self, node):
        return StepTask(self, node)

    @property
    def alive(self):
        return super().alive or bool(self.script and self.script.alive)

    @property
    def completed_at(self):
        return self.script and self.script.finished_at

    def started(self):
        require(self.script.alive, "a task starts with no script")
        super().started()

    def on_task_exit(self, task):
        script, dead = self.script, self.run.dead_nodes
        if script is None or (task.node != script.node and {task.node, script.node} & dead):
            return
        task.is_heard = True
        if task.code and script.alive and not script.blamed:
            script.blamed = task
            for other in self.programs.values():
                if other.node not in dead and self.signalled_at is None:
                    self.world.after(0.1, other.exit, 137)
        script.leave_if_step_is_over()

    def lose(self, node, cut):
        for script in (each for each in self.run.scripts if each.node == node and not cut):
            script.end_with_batch_step()
        super().lose(node, cut)

    def sigkill(self, nodes=None):
        """Only the end of the job or of its node reaches the script, which is in no step."""
        super().sigkill(nodes)
        for script in self.run.scripts:
            is_hit = (
                script.node not in self.run.dead_nodes if nodes is None else script.node in nodes
            )
            if is_hit and not script.supervisor.alive:
                script.end_with_batch_step()
