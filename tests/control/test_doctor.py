"""`doctor`, on records that no scheduler made."""

import json

import pytest

from dunscaith.control.doctor.probe import _is_udp_blocked
from dunscaith.policy.evidence import TaskReport
from dunscaith.records.reports import read_follow_up_log


def test_the_doctor_names_each_fault_and_its_remedy(run, jobs, root):
    jobs["failed"].paths.event(2).write_text("")
    marker = root / "active" / f"{jobs['running'].id}.1"
    marker.unlink()
    answer = run("doctor", "--json")
    failed = [check for check in json.loads(answer.stdout) if check["verdict"] == "failed"]
    assert answer.returncode == 1
    assert [check["name"] for check in failed] == ["scheduler", "records", "records"]
    assert failed[2]["remedy"] == f"run touch {marker}"
    (root.parent / "dunscaith").mkdir()
    (root.parent / "dunscaith/config.yaml").write_text("rooot: /")
    assert "rooot" in run("doctor", XDG_CONFIG_HOME=str(root.parent)).stdout


def test_a_root_with_many_files_is_to_be_pruned(run, jobs, monkeypatch):
    def files():
        return next(c for c in json.loads(run("doctor", "--json").stdout) if c["name"] == "files")

    assert files()["verdict"] == "ok"
    monkeypatch.setattr("dunscaith.control.doctor.checks.MANY_FILES", 20)
    assert (files()["verdict"], "dunscaith prune" in files()["remedy"]) == ("warning", True)


@pytest.mark.parametrize("unanswered", [True, False])
def test_blocked_udp_is_told_by_the_shims_report_and_not_by_its_words(jobs, unanswered):
    record = jobs["failed"]
    message = "silence" if unanswered else "/data/UDP: No such file or directory"
    report = TaskReport(
        task=0, node="n1", outcome="not-started", message=message, unanswered=unanswered
    )
    paths = record.paths.attempt(1)
    paths.ends.mkdir(parents=True, exist_ok=True)
    paths.task_report(0).write_text(report.model_dump_json())
    assert _is_udp_blocked(record) is unanswered


def test_only_its_receipt_shows_that_a_follow_up_job_made_its_pass(jobs, tmp_path):
    record, log = jobs["failed"], tmp_path / "follow-up.log"
    assert not read_follow_up_log(record, log).has_receipt
    log.write_text(f"job {record.id} is out of reach\n")
    assert not read_follow_up_log(record, log).has_receipt
    log.write_text(f"banner\njob {record.id} is failed\n" + "epilog\n" * 500)
    assert read_follow_up_log(record, log).has_receipt
