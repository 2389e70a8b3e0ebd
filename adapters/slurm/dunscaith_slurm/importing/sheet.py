"""Collects the keys and the notes of a draft."""

from collections.abc import Mapping

from dunscaith.spec.draft import Draft, Key, Note, Value
from dunscaith_slurm.importing.expansion import revealed

_LONGEST_QUOTE = 50


class Sheet:
    def __init__(self) -> None:
        self._keys: dict[str, Value] = {}
        self._notes: list[Note] = []
        self._env: dict[str, str] = {}
        # The variables that sbatch would have set, and dunscaith does not or sets otherwise.
        self.facts: dict[str, str] = {}

    def set(self, path: str, value: Value | None) -> None:
        """The path is `nodes` or `slurm.memory`. An empty value is left out."""
        if value:
            self._keys[path] = value

    def add_variables(self, variables: Mapping[str, str]) -> None:
        self._env |= variables
        self.set("env", self._env)

    def section(self, namespace: str) -> dict[str, Value]:
        return {key.name: key.value for key in self.draft.keys if key.namespace == namespace}

    def note(self, line: int | None, text: str, *, edit: bool = False) -> None:
        self._notes.append(Note(line, text, edit))

    @property
    def draft(self) -> Draft:
        keys = [Key(*path.rpartition(".")[::2], value) for path, value in self._keys.items()]
        keys.sort(key=lambda key: (key.namespace != "slurm", key.namespace))
        return Draft(tuple(keys), tuple(dict.fromkeys(self._notes)))


def quoted(thing: object) -> str:
    """Enough of a line to know it by."""
    flat = " ".join(revealed(str(thing)).replace("\\\n", " ").split())
    return f"`{flat}`" if len(flat) <= _LONGEST_QUOTE else f"`{flat[:_LONGEST_QUOTE]}...`"
