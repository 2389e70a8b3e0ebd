"""Limits the size of a sweep, whose members multiply whatever its file holds."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from dunscaith.spec.job import MemberSpec
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.tree import MOST_BYTES, Node
from dunscaith.spec.sweep import PLACEHOLDER, Params

MOST_CHARACTERS = 64 * 1024**2
MOST_VALUES = 2_000_000


class SizeLimit:
    """Adds up the members' sizes as they are made, and raises BadInputError past a limit."""

    def __init__(self, template: Document, size: int, points: Iterable[Params]) -> None:
        """Refuse at once what is plainly too large. Each value must be in one of `points`."""
        self._template, self._values, self._characters = template, 0, 0
        texts, longest = list(_texts(template.root)), _longest_values(points)
        uses = Counter(name for text in texts for name in PLACEHOLDER.findall(text))
        if sum(uses[name] * length for name, length in longest.items()) > MOST_BYTES:
            raise template.refuse(
                "with its values filled in, a member passes the limit of 1 MiB; "
                "move the data to a file of its own"
            )
        fixed = sum(len(PLACEHOLDER.sub("", text)) for text in texts)
        values = len(texts) + len(longest) + uses.total()
        self._check(values * size, fixed * size)

    def add(self, filled: Document, member: MemberSpec) -> None:
        """Count a member, with the variables that its dotenv files have given it."""
        texts = [*_texts(filled.root), *map("".join, member.params.items())]
        for path in (member.job.launch.env_file, member.job.launch.secrets_file):
            texts += map("".join, filled.dotenvs.get(path or "", {}).items())
        self._values += len(texts)
        self._characters += sum(map(len, texts))
        self._check(self._values, self._characters)

    def _check(self, values: int, characters: int) -> None:
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            limit = f"{MOST_VALUES:,} values" if values > MOST_VALUES else "64 MiB"
            raise self._template.refuse(
                f"the members together pass the limit of {limit}; move the data to a file that "
                "the command reads, or split the sweep"
            )


def _texts(node: Node, key: str = "") -> Iterator[str]:
    """Yield a text for each value: its key, and the value itself if that is a scalar."""
    yield key + node.written
    if isinstance(node.value, dict):
        for name, item in node.value.items():
            yield from _texts(item, name)
    elif isinstance(node.value, list):
        for item in node.value:
            yield from _texts(item)


def _longest_values(points: Iterable[Params]) -> Mapping[str, int]:
    longest = dict[str, int]()
    for name, value in (pair for point in points for pair in point.items()):
        longest[name] = max(longest.get(name, 0), len(value))
    return longest
