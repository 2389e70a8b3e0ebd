"""Decides when to warn an attempt's tasks of its time limit, which can move while they run."""

from datetime import timedelta

from dunscaith.supervisor.attempt.poller import Poller

# All in seconds.
# How long before the warning the scheduler is asked whether the limit has been extended.
ASK_AHEAD = 2
# How long before the warning the shims are asked whether any program could save.
LOOK_AHEAD = 5
# The scheduler is asked again if its answer is older, since suspending a job moves its limit.
LONGEST_ANSWER_AGE = 4
# The most that a scheduler which is slow to answer may take from the grace.
LONGEST_QUERY_TIMEOUT = 20
# Between queries, once the scheduler has sent its one SIGURG about the limit.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 15, 60


class TimeWarning:
    """Times the warning, which comes `grace` before the limit, or never if `grace` is None.

    All times are Unix times.
    """

    def __init__(self, grace: timedelta | None, poller: Poller, began: float) -> None:
        self.grace, self._poller, self._began = grace, poller, began
        self._granted, self._has_asked = poller.deadline, False

    @property
    def _is_shortened(self) -> bool:
        return self._granted is None or (self._poller.deadline or 0) < self._granted

    def poll_deadline(self, now: float) -> None:
        """Ask the scheduler for the time limit if a query is due, and more often as it nears.

        The scheduler sends SIGURG only once when the limit is near. Call this after that signal,
        when only a query can show a shortened limit.
        """
        poller, due = self._poller, self.due()
        if self.grace is None or poller.answered_at < poller.asked_at:
            return
        interval = min((due - now) / 4, LONGEST_INTERVAL) if due else LONGEST_INTERVAL
        if not self._has_asked or now - poller.asked_at > max(interval, SHORTEST_INTERVAL):
            self._has_asked = True
            poller.ask_scheduler()

    def due(self) -> float | None:
        """Return the time of the warning, by the latest limit that is known."""
        deadline = self._poller.deadline
        if self.grace is None or deadline is None:
            return None
        due = deadline - self.grace.total_seconds()
        # A partition's default limit can be shorter than the grace.
        return due if due > self._began or self._is_shortened else (self._began + deadline) / 2

    def is_near(self, now: float) -> bool:
        return (due := self.due()) is not None and now >= due - LOOK_AHEAD

    def has_come(self, now: float) -> bool:
        """Tell whether to warn now. Shortly before, have the scheduler confirm the limit."""
        poller, due = self._poller, self.due()
        if due is None or self.grace is None or now < due - ASK_AHEAD:
            return False
        if poller.answered_at < poller.asked_at:
            timeout = ASK_AHEAD + min(self.grace.total_seconds() / 4, LONGEST_QUERY_TIMEOUT)
            return now >= max(due, poller.asked_at + timeout)
        if poller.answered_at < max(due - ASK_AHEAD, now - LONGEST_ANSWER_AGE):
            poller.ask_scheduler()
            return False
        return now >= due
