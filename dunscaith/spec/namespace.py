"""What an extension adds to the job file and to the settings."""

from collections.abc import Callable, Mapping, Sequence

from dunscaith.frozen import frozen
from dunscaith.spec.model import Model

Value = str | int | Sequence["Value"] | Mapping[str, "Value"] | None


@frozen
class Key:
    """One key of the job file. `namespace` names its extension, and is empty at the top level."""

    namespace: str
    name: str
    value: Value
    # The line of the script that it stands for, or 0.
    line: int = 0


@frozen
class Namespace:
    """An extension's name, and its models for the job file and for the settings.

    Every key has a default. An adapter's `settings` is a subclass of its `options`.
    """

    name: str
    options: type[Model]
    settings: type[Model]
    # Returns the job file's keys for a batch script's directives, or raises MistakesError.
    read_script: Callable[[str], Sequence[Key]] | None = None
