"""The base classes of the values that are printed as JSON or kept in the record."""

from collections.abc import Iterable
from typing import ClassVar

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from dunscaith.frozen import frozen


class Fact(BaseModel):
    """An immutable model, whose keys are camelCase in JSON."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    # If this names any fields, `repr` and `str` show only those of them that have something to say.
    SHOWN: ClassVar[tuple[str, ...]] = ()

    def __repr_args__(self) -> Iterable[tuple[str | None, object]]:
        if not self.SHOWN:
            return super().__repr_args__()
        values = ((name, getattr(self, name, None)) for name in self.SHOWN)
        said = ((name, value) for name, value in values if value not in (None, "", "none", ()))
        return [(name, str(value) if isinstance(value, str) else value) for name, value in said]


class Stored(Fact):
    """Part of a job.json or of an event, which a release must understand whole to act on.

    It shares no model with the job file, whose keys and checks are free to change. A key that is
    added here needs a `Since`, and a new kind of event a `FORMAT`.
    """

    model_config = ConfigDict(extra="forbid")

    FORMAT: ClassVar[int] = 1

    @property
    def least_format(self) -> int:
        """The lowest format that can store this value.

        Override it when an old key gains a value.
        """
        return self.FORMAT


@frozen
class Since:
    """Annotates a key that is left out at its default, and otherwise needs this format."""

    format: int
