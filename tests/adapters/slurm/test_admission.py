"""Reading Slurm's answers on whether a job would be accepted, and whether it could start."""

import pytest

from dunscaith.errors import SchedulerError
from dunscaith_slurm import admission
from dunscaith_slurm.commands import Answer

STARTS = (
    "sbatch: Job 2 to start at 2030-01-01T00:00:00 using 4 processors on nodes n1 in partition a"
)
FAILS = "allocation failure: "


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (Answer(0, "Welcome\n", STARTS), None),
        (Answer(1, "", FAILS + "Requested node configuration is not available"), None),
        (Answer(1, "", FAILS + "Required partition not available (inactive or drain)"), None),
        (Answer(1, "", "sbatch: error: QOSGrpSubmitJobsLimit"), "a count"),
        (Answer(1, "", FAILS + "Access/permission denied"), "lasting"),
        (Answer(0, "Use a login node.\n", ""), "lasting"),
    ],
)
def test_a_lack_of_nodes_is_no_submit_limit(answer, expected):
    limit = admission.read_submit_limit(answer)
    assert (limit and ("a count" if limit.is_count else "lasting")) == expected


@pytest.mark.parametrize("code", [1, None])
def test_a_controller_that_is_away_says_nothing_of_a_submit_limit(code):
    said = "Unable to contact slurm controller (connect failure)" * bool(code)
    with pytest.raises(SchedulerError):
        admission.read_submit_limit(Answer(code, "", said))


@pytest.mark.parametrize(
    ("asked", "partitions", "own", "is_certain"),
    [
        ("cpu=1,node=1", "", "gres/gpu=1", True),
        ("cpu=1,gres/gpu=1", "", "gres/gpu=1", None),
        ("cpu=1,node=1", "node=2", "", True),
        ("cpu=1,node=1", "node=2", "node=1", False),
        ("cpu=1,mem=1G", "", "mem=1024", None),
        ("cpu=1,mem=256M", "", "mem=1024", False),
        ("cpu=1,gres/gpu=2", "", "gres/gpu:h100=1", False),
        ("cpu=1", "", "cpu=4,gres/gpu:h100=1", True),
    ],
)
def test_only_what_slurm_cannot_make_up_is_certainly_short(asked, partitions, own, is_certain):
    text = f"QOS=a(2) MaxWallPJ= MinTRESPJ={partitions} X=1\nQOS=b(1) MinTRESPJ={own} X=1\n"
    short = admission.shortfall({"ReqTRES": asked}, ["a", "b"], text)
    assert (short and short.is_certain) == is_certain
