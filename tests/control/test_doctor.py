"""`doctor`, on records that no scheduler made."""

import json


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
