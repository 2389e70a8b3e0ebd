"""Whatever Slurm's logs hold, they give only signs that they spell out."""

from dunscaith_slurm import logs
from tests import noise

WORDS = ("=== Slurm job 7, restart ", "=== Slurm job ", "*** JOB 7 ON n1 CANCELLED AT now", " ***")
WORDS += ("*** JOB 8 ON n1 CANCELLED AT now", " DUE TO ", "PREEMPTION", "TIME LIMIT", ",")
WORDS += ("Node failure on ", "failed on node n1: ", "Communication", "oom-kill event")
TEXTS = [
    *(each.replace("9" * 5000, "9" * 400) for each in noise.random_text(500, WORDS)),
    *(each.decode(errors="replace") for each in noise.random_bytes(50)),
    f"=== Slurm job 7, restart {'9' * 5000}",
]


def test_any_batch_log_gives_signs_only_of_its_own_job():
    signed = 0
    for text in TEXTS:
        signs, rest = logs.read_batch_log(text, "7", 0)
        assert len(signs) <= text.count("*** JOB 7 "), text
        assert (len(rest) <= 400, "\n" in rest) == (True, False), text
        signed += bool(signs)
    assert signed


def test_any_step_log_gives_only_lost_nodes_and_kills_for_memory():
    causes = set()
    for text in TEXTS:
        signs, rest = logs.read_step_log(text)
        for sign in signs:
            causes.add(sign.cause)
            assert (sign.node or "oom-kill event") in text
        assert (len(rest) <= 400, "\n" in rest) == (True, False), text
    assert causes == {"node-lost", "out-of-memory"}
