"""The parsers read what each version of Slurm really printed."""

import pytest

from tests.adapters.slurm.answers import DIRECTORY, check_answers


@pytest.mark.parametrize("version", ["22.05", "24.11", "26.05"])
def test_the_recorded_answers(version):
    [directory] = DIRECTORY.glob(f"{version}.*")
    check_answers({path.stem: path.read_text() for path in directory.iterdir()})
