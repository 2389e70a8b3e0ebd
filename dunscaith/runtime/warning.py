"""When an attempt's workers are warned of its time limit."""

from datetime import timedelta

from dunscaith.runtime.watch import Watch

# Seconds before the warning, to learn of a limit that has been extended.
ASK_AHEAD = 2


class TimeWarning:
    """All times are Unix times."""

    def __init__(self, lead: timedelta | None, watch: Watch, began: float) -> None:
        self._lead, self._watch, self._began = lead, watch, began

    def due(self) -> float | None:
        deadline = self._watch.deadline
        if self._lead is None or deadline is None:
            return None
        due = deadline - self._lead.total_seconds()
        # A partition's default limit can be shorter than the grace.
        return due if due > self._began else (self._began + deadline) / 2

    def has_come(self, now: float) -> bool:
        if (due := self.due()) is None:
            return False
        if now >= due - ASK_AHEAD > self._watch.asked_at:
            self._watch.ask_scheduler()
            return False
        return now >= due
