"""Has the surviving ranks save their last step, before a fault ends the attempt.

The supervisor numbers its requests, and each shim says which one its ranks have answered.
"""

from dunscaith.policy.training import Phase
from dunscaith.supervisor.attempt.heartbeat import Heartbeat

# Seconds that the ranks get to answer a stop by themselves.
SHORTEST_WAIT = 2


class Rescues:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._asked_at = 0.0
        # Whether the requests before the kill and during a stop have been made.
        self._is_final = self._is_for_stop = False
        # The tasks that were last quiet.
        self._quiet: set[int] = set()
        # For each monitor, how many of its failed tasks had come by the last request.
        self._covered: dict[int, int] = {}

    def attend(self, now: float, quiet: set[int], timeout: float) -> None:
        """Ask when a node falls quiet, since a lease may end before the node is given up.

        Also ask when a task of a script's step fails, whose exit may make srun kill the others.
        """
        shims = self._heartbeat.shims
        failed = {task: shim.failed_tasks for task, shim in shims.items() if shim.failed_tasks}
        is_new = quiet - self._quiet or failed != self._covered
        self._quiet, self._covered = quiet, failed
        if is_new:
            self._ask(now)
        if failed and self._is_over(now, timeout):
            for task, count in failed.items():
                self._heartbeat.release(shims[task], count)

    def attend_stop(self, now: float, waited: float, left: float) -> None:
        """Ask once a third of a stop's time has gone, if no save has begun, as in a long step."""
        if self._is_for_stop or waited < max(left / 2, SHORTEST_WAIT):
            return
        pulses = [pulse for shim in self._heartbeat.shims.values() for pulse in shim.pulses]
        if pulses and all(each.can_rescue and each.phase is not Phase.SAVE for each in pulses):
            self._is_for_stop = True
            self._ask(now)

    def allow_kill(self, now: float, timeout: float) -> bool:
        """Ask for a last rescue, and tell whether that is over."""
        if not self._is_final:
            self._is_final = True
            self._ask(now)
        return self._is_over(now, timeout)

    def _ask(self, now: float) -> None:
        self._asked_at = now
        self._heartbeat.ask_for_rescue()

    def _is_over(self, now: float, timeout: float) -> bool:
        heartbeat = self._heartbeat
        living = (shim for task, shim in heartbeat.shims.items() if task not in self._quiet)
        is_awaited = any(shim.pulses and shim.rescued < heartbeat.rescue for shim in living)
        return not is_awaited or now - self._asked_at > timeout
