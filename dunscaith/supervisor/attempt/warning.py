"""When an attempt's workers are warned of its time limit."""

from datetime import timedelta

from dunscaith.supervisor.attempt.watch import Watch

# Seconds before the warning, to learn of a limit that has been extended.
ASK_AHEAD = 2
# Seconds before it, for the shims to say whether anything could save.
LOOK_AHEAD = 5
# An older answer is asked for again, since suspending a job moves its limit.
FRESH = 4
# The most that a scheduler which is slow to answer may take from the grace.
LONGEST_WAIT = 20
# Between questions, once the scheduler has used up its one notice of the limit.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 15, 60


class TimeWarning:
    """All times are Unix times."""

    def __init__(self, lead: timedelta | None, watch: Watch, began: float) -> None:
        self._lead, self._watch, self._began = lead, watch, began
        self._granted, self._has_asked = watch.deadline, False

    @property
    def _is_shortened(self) -> bool:
        return self._granted is None or (self._watch.deadline or 0) < self._granted

    def follow(self, now: float) -> None:
        """After the scheduler's notice. From then on only asking shows a shortened limit."""
        watch, due = self._watch, self.due()
        if self._lead is None or watch.answered_at < watch.asked_at:
            return
        interval = min((due - now) / 4, LONGEST_INTERVAL) if due else LONGEST_INTERVAL
        if not self._has_asked or now - watch.asked_at > max(interval, SHORTEST_INTERVAL):
            self._has_asked = True
            watch.ask_scheduler()

    def due(self) -> float | None:
        deadline = self._watch.deadline
        if self._lead is None or deadline is None:
            return None
        due = deadline - self._lead.total_seconds()
        # A partition's default limit can be shorter than the grace.
        return due if due > self._began or self._is_shortened else (self._began + deadline) / 2

    def is_near(self, now: float) -> bool:
        return (due := self.due()) is not None and now >= due - LOOK_AHEAD

    def has_come(self, now: float) -> bool:
        watch, due = self._watch, self.due()
        if due is None or self._lead is None or now < due - ASK_AHEAD:
            return False
        if watch.answered_at < watch.asked_at:
            patience = ASK_AHEAD + min(self._lead.total_seconds() / 4, LONGEST_WAIT)
            return now >= max(due, watch.asked_at + patience)
        if watch.answered_at < max(due - ASK_AHEAD, now - FRESH):
            watch.ask_scheduler()
            return False
        return now >= due
