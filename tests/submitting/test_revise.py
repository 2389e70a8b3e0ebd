"""What `update` and `resubmit` change in a job that has been submitted, and what they refuse."""

import pytest

import dunscaith
from dunscaith.errors import BadInputError
from dunscaith.records.events import Changed

OUT_OF_MEMORY = [{"on": ["out-of-memory"], "action": "resubmit", "budget": 1}]
# The change; then its summary, and a field of the job with its new value.
CHANGES = {
    "nodes": ({"set": {"nodes": 2}}, "nodes 2", "nodes", 2),
    "the command": ({"set": {"command": ["tune"]}}, "command", "command", ("tune",)),
    "a variable, by name alone": ({"env": {"A": "hush"}}, "env A", "env_names", ("A",)),
    "a secret, by name alone": (
        {"secrets": {"T": "hush"}},
        "secrets T",
        "secret_names",
        ("T",),
    ),
}
# The scheduler's answers, the change, and part of the refusal.
REFUSALS = {
    "a key that cannot change": ({}, {"workDir": "/"}, "only these can be changed: command"),
    "a value that no job file could have": ({}, {"nodes": 0}, "nodes"),
    "more than the cluster has": ({"obstacle": "only 3 nodes"}, {"nodes": 9}, "only 3 nodes"),
    "what sbatch would refuse": ({"refusal": "over the limit"}, {"nodes": 2}, "over the limit"),
    "a rule with a new flaw": ({}, {"recovery.rules": OUT_OF_MEMORY}, "rule 0 is unverified"),
}


@pytest.fixture
def summaries(bench):
    def summaries(job):
        return [each.summary for each in bench.record(job).events if isinstance(each, Changed)]

    return summaries


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_for_the_next_attempt(bench, summaries, name):
    change, summary, key, value = CHANGES[name]
    bench.start(job := bench.submit())
    before = getattr(bench.record(job).job, key)
    dunscaith.update(job, **change)
    record = bench.record(job)
    assert (getattr(record.job, key), getattr(record.next_job, key)) == (before, value)
    assert summaries(job) == [summary]


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refused_change_records_nothing(bench, summaries, name):
    answers, change, said = REFUSALS[name]
    job = bench.submit()
    bench.scheduler.answer(**answers)
    with pytest.raises(BadInputError, match=said):
        dunscaith.update(job, set=change)
    assert summaries(job) == []


def test_a_change_to_the_same_value_records_nothing(bench, summaries):
    dunscaith.update(job := bench.submit(), set={"nodes": 1})
    assert summaries(job) == []


def test_new_resources_replace_a_pending_job(bench):
    old = bench.request(job := bench.submit()).token
    dunscaith.update(job, set={"nodes": 2})
    assert (bench.scheduler.runs[old].state, bench.request(job).nodes) == ("CANCELLED", 2)


def test_a_flaw_that_was_accepted_at_submit_needs_no_second_acceptance(bench, summaries):
    job = bench.submit(rules=OUT_OF_MEMORY, flags={"accept_unverified": [0]})
    dunscaith.update(job, env={"A": "1"})
    assert summaries(job) == ["env A"]


def test_a_change_keeps_the_shell_and_the_settings_of_the_submit(bench, monkeypatch):
    monkeypatch.setenv("KEPT", "then")
    job = bench.submit(env={"A": "1"}, launch={"setup": "module load old", "ttl": "1h"})
    before = bench.record(job).job
    monkeypatch.setenv("KEPT", "now")
    bench.configure(followUps=False)
    dunscaith.update(job, env={"B": "2"}, set={"extensions.launch.setup": "module load new"})
    record = bench.record(job)
    after, variables = (
        record.next_job,
        record.read_revised(record.paths.environment, record.next_job),
    )
    assert [variables[name] for name in ("KEPT", "A", "B")] == ["then", "1", "2"]
    assert (after.follow_ups, after.ttl, after.launch.setup) == (
        True,
        before.ttl,
        ("module load new",),
    )


def test_new_resources_are_a_warning_where_the_nodes_cannot_submit(bench):
    bench.configure(submitFromCompute=False)
    status = dunscaith.update(bench.submit(), set={"nodes": 2})
    assert "only a reconcile can submit here" in status.warning


def test_resubmit_runs_a_finished_job_as_changed(bench):
    bench.end(job := bench.submit(), "failed")
    dunscaith.resubmit(job, set={"nodes": 3})
    assert (bench.is_queued(job), bench.request(job).nodes) == (True, 3)
