"""Gives a resumed optimizer the values that the job's owner has changed, such as the learning rate.

A checkpoint holds those values too, so a resume would otherwise put the old ones back unseen.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from dunscaith.hooks import channel, ranks
from dunscaith.hooks.adoption import Adoption

NAMES = ("lr", "weight_decay", "momentum", "betas", "eps")
# The rates from which a group's schedule is worked out. The first is the script's own.
RATES = ("initial_lr", "lr", "max_lr", "min_lr")

# For each parameter group, its values by name.
Values = list[dict[str, Any]]


def configured(optimizers: Iterable[Any]) -> Values:
    """Read what the script has set, before a checkpoint is loaded over it."""
    return [
        {k: _plain(v) for k, v in {**group, "lr": _base(group)}.items() if k in NAMES}
        for _, group in _groups(optimizers)
    ]


def carry_over(
    adopted: Adoption, wanted: Values, step: int, optimizers: Iterable[Any], schedulers: Any
) -> None:
    """Set each value that differs from what the script had set when it saved this step."""
    history = [each for each in adopted.entry.kept.get("rates", ()) if each[0] < step]
    saved = history[-1][1] if history else wanted
    adopted.keep(rates=history if history and saved == wanted else [*history, [step, wanted]])
    changes, schedulers = {}, _unwrapped(schedulers)
    for (optimizer, group), was, now in zip(_groups(optimizers), saved, wanted):
        for name, value in now.items():
            if value is None or was.get(name) in (None, value):
                continue
            changes[name] = f"{name} is {value}, where the save had {was[name]}"
            if name == "lr":
                _set_rate(optimizer, group, value, schedulers)
            else:
                group[name] = tuple(value) if isinstance(value, list) else value
    for each in schedulers:
        # DeepSpeed's own schedulers take their rates from the script, but only from the next step.
        if (at := getattr(each, "last_batch_iteration", -1)) >= 0:
            each.step(at)
    if changes and ranks.is_first():
        channel.note(f"from step {step + 1}, {'; '.join(changes.values())}")


def _set_rate(optimizer: Any, group: Any, rate: float, schedulers: Sequence[Any]) -> None:
    """Scale a group's whole schedule, so that it stays at the same point of it."""
    old = _base(group)
    group.update({k: group[k] * rate / old if old else rate for k in RATES if k in group})
    at = next(at for at, each in enumerate(optimizer.param_groups) if each is group)
    for each in schedulers:
        own = getattr(getattr(each, "optimizer", None), "param_groups", ())
        if any(other is group for other in own):
            for name, value in (("base_lrs", rate), ("_last_lr", group["lr"])):
                if name in vars(each):
                    vars(each)[name][at] = value


def _unwrapped(schedulers: Sequence[Any]) -> list[Any]:
    """List these schedulers, and those in their chains, sequences and wrappers."""
    for each in (found := [*schedulers]):
        found += getattr(each, "_schedulers", ())
        found += [each.scheduler] if hasattr(each, "scheduler") else []
    return found


def _groups(optimizers: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [(each, group) for each in optimizers for group in getattr(each, "param_groups", ())]


def _base(group: Any) -> Any:
    return group.get("initial_lr", group.get("lr"))


def _plain(value: Any) -> Any:
    """Return a value as JSON would give it back, or None if it is not made of numbers."""
    if isinstance(value, (tuple, list)):
        return [*map(_plain, value)]
    return float(value) if isinstance(value, (int, float)) else None
