"""What the parsers must make of the five jobs of tests/cluster/test_answers.py."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from dunscaith.adapter import Phase
from dunscaith_slurm import logs, site, tables
from tests.adapters.slurm.test_script import REQUEST

DIRECTORY = Path(__file__).with_name("recorded")
NAME = "fit.01ARZ3NDEKTSV4RRFFQ69G5FAV"


def causes(signs):
    return {sign.cause for sign in signs}


def check_answers(answers):
    runs = sorted(tables.read_queue(answers["squeue"], None), key=lambda run: run.token)
    held, blocked, running, cancelled, preempted = runs
    assert (held.phase, held.holder, held.blocked) == (Phase.PENDING, "user", False)
    assert (blocked.phase, blocked.blocked) == (Phase.PENDING, True)
    assert (running.phase, running.nodes, running.signs) == (Phase.RUNNING, ("n1", "n2"), ())
    assert running.end > cancelled.end
    assert (cancelled.phase, causes(cancelled.signs)) == (Phase.ENDED, {"cancelled"})
    assert (preempted.phase, causes(preempted.signs)) == (Phase.ENDED, {"preempted"})

    past = {run.token: run for run in tables.read_accounts(answers["sacct"], None, 60101)}
    assert [sign.actor for sign in past[cancelled.token].signs] == ["administrator"]
    assert (causes(past[preempted.token].signs), past[preempted.token].nodes) == (
        {"preempted"},
        ("n3",),
    )
    for run in (cancelled, preempted):
        assert causes(logs.read_batch_log(answers["logs"], run.handle.id, 0)[0]) == causes(
            run.signs
        )

    survey = site.survey(site.read_config(answers["config"]))
    assert (survey.cluster, survey.accounting, survey.kill_wait) == ("test", True, 5)
    fits = replace(REQUEST, options={}, nodes=3, gpus_per_node=2, workers_per_node=2)
    partitions = site.named(None, site.read_partitions(answers["partitions"]))
    assert site.usable_nodes(fits, partitions, answers["sinfo"]) == ["n1", "n2", "n3"]
    assert site.usable_nodes(replace(fits, gpus_per_node=3), partitions, answers["sinfo"]) == []
    assert site.obstacle(fits, partitions) is None
    assert "48h" in site.obstacle(replace(fits, time_limit=timedelta(days=3)), partitions)
