"""Reads the manual's pages: their blocks of code, their sessions and their tables."""

import re
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
README, DOCS = CHECKOUT / "README.md", CHECKOUT / "docs"
PAGES = [README, CHECKOUT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
# Its job has no file, and tests/cluster/test_functions.py runs it.
FUNCTIONS = DOCS / "tasks/functions.md"
TASKS = sorted(set(DOCS.glob("tasks/*.md")) - {FUNCTIONS})
BLOCK = re.compile(r"^(?:Save this as `(.*)`:\n\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


class Block(NamedTuple):
    # The file that the reader is told to save it as, if any.
    file: str
    language: str
    text: str

    @property
    def is_settings(self):
        return self.text.startswith("# config.yaml")


def name(page):
    return str(page.relative_to(CHECKOUT))


def blocks(page, *languages):
    found = map(Block._make, BLOCK.findall(page.read_text()))
    return [each for each in found if each.language in languages or not languages]


def prose(page):
    return BLOCK.sub("", page.read_text())


def session(block):
    """Each command of a console block, with what it is shown to print."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE)


def section(page, heading):
    """The text of a page of the reference from a heading to the next."""
    text = prose(DOCS / "reference" / page)
    [found] = re.findall(rf"(?ms)^#+ {re.escape(heading)}(?::[^\n]*)?\n(.*?)(?=^#|\Z)", text)
    return found


def rows(text):
    """The cells of each row of the first table, less its header."""
    lines = re.search(r"(?m)(^\|.*\n)+", text)[0].splitlines()[2:]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def code(text):
    return re.findall(r"`([^`]+)`", text)
