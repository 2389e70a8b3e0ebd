"""Each excuse of the simulation stands for a limit that the manual states."""

import math
from pathlib import Path

import pytest

from tests.simulation.excuses import EXCUSES

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("excuse", EXCUSES, ids=lambda each: each.name)
def test_an_excuse_is_bounded_and_quotes_a_limit(excuse):
    _, _, limits = (DOCS / excuse.page).read_text().partition("\n## Limits\n")
    assert excuse.limit in limits
    assert 0 < excuse.seconds < math.inf


def test_each_excuse_is_used_by_a_check():
    checks = (each for each in Path(__file__).parent.glob("*.py") if each.stem != "excuses")
    text = "".join(each.read_text() for each in checks if not each.stem.startswith("test_"))
    assert [each.name for each in EXCUSES if f"excuses.{each.test.__name__}" not in text] == []
