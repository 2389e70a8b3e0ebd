"""What Slurm's commands and logs say, in their odd forms too."""

import time

import pytest

from dunscaith.adapter import Gpus, Handle, Phase, SubmitError
from dunscaith.errors import SchedulerError
from dunscaith_slurm import gpus, logs, site, tables
from dunscaith_slurm.commands import Answer, Commands
from dunscaith_slurm.hostlist import expand
from dunscaith_slurm.sbatch import read_answer
from dunscaith_slurm.states import explain

TOKEN = "01ARZ3NDEKTSV4RRFFQ69G5FAV-2"
FAILED = "sbatch: error: Batch job submission failed: "


def queued(*rows):
    return tables.read_queue("\n".join(["JOBID|STATE|", *rows]), None)


def row(state="RUNNING", nodes="n1", reason="None", name=f"fit.{TOKEN}"):
    return f"7|{state}|0|N/A|1893456000|{nodes}|{name}|{reason}"


def accounted(*rows):
    return tables.read_accounts(
        "\n".join(["JobIDRaw|State|End|NodeList|JobName", *rows]), None, 1000
    )


@pytest.mark.parametrize("state", ["LEVITATING", "OUT_OF_ME+", "?", ""])
def test_a_strange_state_is_no_ending(state):
    [run] = queued(row(state))
    assert (run.phase, run.signs) == (Phase.UNRECOGNISED, ())


def test_one_bad_row_spoils_no_other():
    runs = queued(f"8|RUNN fit.{TOKEN}", "9|PENDING|0|N/A|N/A||other|None", row())
    assert [run.phase for run in runs] == [Phase.UNRECOGNISED, Phase.RUNNING]


@pytest.mark.parametrize(("later", "explained"), [(0, True), (1, True), (2, False)])
def test_a_preemption_explains_only_a_cancel_in_its_second_or_the_next(later, explained):
    times = f"1893456000|{1893456000 + later}"
    [run] = queued(f"7|COMPLETING|0|{times}|n1|fit.{TOKEN}|None")
    assert [(sign.cause, sign.explains_cancel) for sign in run.signs] == [("preempted", explained)]


def test_a_reason_is_free_text():
    [run] = queued(row("PENDING", "", "ReqNodeNotAvail, UnavailableNodes:n[1|2]"))
    assert run.reason.startswith("nodes that it needs are down")
    assert not run.blocked


def test_a_name_that_holds_another_jobs_token_is_not_that_job():
    assert queued(row(name=f"after-{TOKEN[:-1]}9.{TOKEN}"))[0].token == TOKEN


@pytest.mark.parametrize("text", ["", "Welcome to the cluster\n"])
def test_no_table_is_not_an_empty_table(text):
    with pytest.raises(SchedulerError):
        tables.read_queue(text, None)


@pytest.mark.parametrize(
    ("reason", "blocked"),
    [
        *((each, True) for each in ("PartitionTimeLimit", "InvalidQOS", "QOSMaxGRESPerJob")),
        *((each, False) for each in ("Priority", "QOSMaxGRESPerUser", "PartitionDown", "Novel")),
    ],
)
def test_which_reasons_waiting_cannot_clear(reason, blocked):
    words, is_blocked = explain(reason)
    assert (reason in words, is_blocked) == (True, blocked)


@pytest.mark.parametrize(("uid", "actor"), [(1000, "user"), (0, "administrator")])
def test_a_cancel_keeps_its_uid(uid, actor):
    [run] = accounted(f"7|CANCELLED by {uid}|None|None assigned|fit.{TOKEN}")
    assert (run.signs[0].actor, f"uid {uid}" in run.signs[0].detail) == (actor, True)


def test_a_reused_id_lends_no_evidence():
    [run] = accounted(
        f"7|FAILED|1893456000|n1|fit.{TOKEN}",
        "7|FAILED|1|n1|other",
        "7.0|OUT_OF_MEMORY|1|n1|attempt-1",
    )
    assert run.signs == ()


def test_a_job_that_shrank_has_not_restarted():
    [run] = accounted(
        f"7|RESIZING|1893456000|n1|fit.{TOKEN}", f"7|FAILED|1893456009|n1|fit.{TOKEN}"
    )
    assert (run.restarts, run.state) == (0, "FAILED")


@pytest.mark.parametrize(
    ("hosts", "names"),
    [
        ("gpu[08-10,15],login", "gpu08 gpu09 gpu10 gpu15 login"),
        ("r[1-2]n[1-2]-ib", "r1n1-ib r1n2-ib r2n1-ib r2n2-ib"),
        *((each, "") for each in ("None assigned", "(null)", "None", "", "n[1-", "a;b")),
    ],
)
def test_host_lists(hosts, names):
    assert expand(hosts) == tuple(names.split())


@pytest.mark.parametrize(
    ("out", "handle"),
    [
        ("42\n", Handle(id="42")),
        ("42;test\n", Handle(id="42")),
        ("42;other\n", Handle(id="42", cluster="other")),
        ("You have 900 hours\nSubmitted batch job 42\n", Handle(id="42")),
    ],
)
def test_sbatch_names_a_job(out, handle):
    assert read_answer(Answer(0, out, ""), "test") == handle


@pytest.mark.parametrize(
    ("answer", "rebuff"),
    [
        (Answer(1, "", FAILED + "Socket timed out on send/recv operation"), "unclear"),
        (Answer(1, "", FAILED + "Unable to contact slurm controller (receive failure)"), "unclear"),
        (Answer(1, "", FAILED + "Something new"), "unclear"),
        (Answer(None, "", ""), "unclear"),
        (Answer(0, "", ""), "unclear"),
        (Answer(0, "900\n42\n", ""), "unclear"),
        (Answer(1, "42\n", FAILED + "Invalid account"), "unclear"),
        (Answer(1, "", "wrapper: invalid banner"), "unclear"),
        (Answer(1, "", FAILED + "Unable to contact slurm controller (connect failure)"), "busy"),
        (Answer(1, "", FAILED + "Rate limit exceeded, please retry later"), "busy"),
        (Answer(1, "", FAILED + "Requested node configuration is not available"), "refused"),
        (Answer(1, "", FAILED + "Invalid qos specification"), "refused"),
    ],
)
def test_whatever_is_not_known_to_be_a_refusal_is_unclear(answer, rebuff):
    with pytest.raises(SubmitError) as caught:
        read_answer(answer, "test")
    assert caught.value.rebuff == rebuff


@pytest.mark.parametrize(
    ("drain", "explains"),
    [
        ("n1|1893456001|Prolog error", True),
        ("n2|1893456001|Prolog error", False),
        ("n1|1893450000|Prolog error", False),
        ("n1|1893456001|maintenance", False),
    ],
)
def test_only_a_prolog_that_failed_there_and_then_explains_a_cancel(drain, explains):
    assert bool(site.prolog_signs(queued(row("CANCELLED"))[0], drain)) == explains


BATCH_LOG = """\
=== Slurm job 7, restart 0
=== Slurm job 8, restart 0
a duplicate's line
slurmstepd-n2: error: *** JOB 8 ON n2 CANCELLED AT 2030-01-01T00:00:00 ***
slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2030-01-01T00:00:09 DUE TO PREEMPTION ***
=== Slurm job 7, restart 1
the second run's line
"""


@pytest.mark.parametrize(
    ("job", "restarts", "causes", "output"),
    [
        ("7", 0, ["preempted"], ""),
        ("7", 1, [], "the second run's line"),
        ("8", 0, ["cancelled"], "a duplicate's line"),
    ],
)
def test_a_batch_log_is_evidence_only_for_the_run_that_it_names(job, restarts, causes, output):
    signs, rest = logs.read_batch_log(BATCH_LOG, job, restarts)
    assert ([sign.cause for sign in signs], rest) == (causes, output)


@pytest.mark.parametrize(("restarts", "cause"), [(0, "requeued"), (1, "time-limit")])
def test_a_run_whose_separator_was_lost_lends_its_notice_to_no_earlier_one(restarts, cause):
    notice = "*** JOB 7 ON n1 CANCELLED AT 2030-01-01T00:00:00 DUE TO {} ***\n"
    text = (
        "=== Slurm job 7, restart 0\n" + notice.format("JOB REQUEUE") + notice.format("TIME LIMIT")
    )
    assert [sign.cause for sign in logs.read_batch_log(text, "7", restarts)[0]] == [cause]


def test_a_command_that_hangs_is_ended_with_its_children(tmp_path):
    commands = Commands({"PATH": "/usr/bin:/bin"}, None)
    answer = commands.run("sh", "-c", "(sleep 1; touch late) & wait", cwd=tmp_path, timeout=0.1)
    assert (answer.code, answer.complaint) == (None, "no answer in time")
    time.sleep(1.2)
    assert not (tmp_path / "late").exists()


@pytest.mark.parametrize(("cluster", "words"), [(None, "x\n"), ("other", "--clusters=other x\n")])
def test_only_another_cluster_is_named(cluster, words):
    assert Commands({"PATH": "/usr/bin:/bin"}, "test").ask("echo", "x", cluster=cluster) == words


def component(number, position, state="RUNNING", nodes="n1", reason="None"):
    name = f"fit.{TOKEN}" + f"+{position}" * bool(position)
    return f"{number}{row(state, nodes, reason, name)[1:]}"


def test_duplicate_heterogeneous_jobs_each_keep_their_own_components():
    rows = component(8, 1, nodes="n2"), component(20, 0, nodes="n3"), component(7, 0)
    runs = queued(*rows, component(21, 1, nodes="n4"))
    assert {run.handle.id: run.nodes for run in runs} == {"7": ("n1", "n2"), "20": ("n3", "n4")}


def test_a_heterogeneous_job_is_over_only_when_all_of_it_is():
    [run] = queued(component(7, 0, "COMPLETED"), component(8, 1))
    assert run.phase is Phase.ENDING


def test_a_component_tells_of_its_lost_node_and_not_of_its_cancel():
    rows = component(7, 0, "FAILED"), component(8, 1, "NODE_FAIL"), component(9, 2, "CANCELLED")
    assert [sign.cause for sign in queued(*rows)[0].signs] == ["node-lost"]


def test_gpus_are_counted_once_and_a_drained_node_has_none_free():
    lines = (
        "a|short|mixed|gpu:h100:8(S:0-1),shard:16|gpu:h100:3(IDX:0-2),shard:0",
        "a|long|mixed|gpu:h100:8(S:0-1),shard:16|gpu:h100:3(IDX:0-2),shard:0",
        "b|long|drained|gpu:h100:4|gpu:h100:0(IDX:N/A)",
        "c|old|idle|gpu:2|gpu:(null):0(IDX:N/A)",
        "d|cpu|idle|(null)|gpu:0",
    )
    assert gpus.read("\n".join(lines)) == [
        Gpus("gpu", 2, 2, 2, ("old",)),
        Gpus("h100", 8, 12, 5, ("short", "long")),
    ]


@pytest.mark.timeout(120)
def test_a_wrappers_background_child_does_not_hold_its_answer_up(tmp_path):
    script = "mkfifo gate; cat gate & head -c 300000 /dev/zero; echo late >&2"
    answer = Commands({"PATH": "/usr/bin:/bin"}, None).run("sh", "-c", script, cwd=tmp_path)
    (tmp_path / "gate").write_text("")
    assert (answer.code, len(answer.out), answer.err) == (0, 300000, "late\n")
