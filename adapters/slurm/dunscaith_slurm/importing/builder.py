"""Collects the keys and the notes of the job file that is being drafted."""

from collections.abc import Mapping

from dunscaith.spec.draft import Draft, Key, Note, Value
from dunscaith_slurm.importing.expansion import reveal

_LONGEST_QUOTE = 50


class DraftBuilder:
    def __init__(self) -> None:
        self._keys: dict[str, Value] = {}
        self._notes: list[Note] = []
        self._env: dict[str, str] = {}
        # The variables that sbatch would have set, and dunscaith does not or sets otherwise.
        self.slurm_variables: dict[str, str] = {}

    def set(self, path: str, value: Value | None) -> None:
        """Set the key at a path such as `nodes` or `slurm.memory`, unless the value is empty."""
        if value:
            self._keys[path] = value

    def add_variables(self, variables: Mapping[str, str]) -> None:
        self._env |= variables
        self.set("env", self._env)

    def section(self, namespace: str) -> dict[str, Value]:
        """Return the keys set so far in an extension, or at the top level for ""."""
        return {key.name: key.value for key in self.build().keys if key.namespace == namespace}

    def note(self, line: int | None, text: str, *, edit: bool = False) -> None:
        """Add a note on a line of the script. `edit` means that the user must act on it."""
        self._notes.append(Note(line, text, edit))

    def build(self) -> Draft:
        keys = [Key(*path.rpartition(".")[::2], value) for path, value in self._keys.items()]
        keys.sort(key=lambda key: (key.namespace != "slurm", key.namespace))
        return Draft(tuple(keys), tuple(dict.fromkeys(self._notes)))


def quoted(thing: object) -> str:
    """Return the start of a piece of the script, on one line and in backquotes, for a note."""
    flat = " ".join(reveal(str(thing)).replace("\\\n", " ").split())
    return f"`{flat}`" if len(flat) <= _LONGEST_QUOTE else f"`{flat[:_LONGEST_QUOTE]}...`"
