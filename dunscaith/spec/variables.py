"""A job's variables, and the names that they may have."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator

from dunscaith.spec.model import Text

RESERVED_PREFIX = "DISPATCH_"


def check_name(name: str) -> str:
    if not name:
        raise ValueError("a variable's name may not be empty")
    if "=" in name:
        raise ValueError('a variable\'s name may not contain "="; write NAME: value')
    if name.startswith(RESERVED_PREFIX):
        raise ValueError(f"rename it, since names that begin with {RESERVED_PREFIX} are reserved")
    return name


Variables = Mapping[Annotated[Text, AfterValidator(check_name)], Text]
