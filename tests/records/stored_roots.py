"""Reads a record root that an earlier release wrote, and that the tests keep as a fixture."""

import json
import subprocess
import sys

# These change with the time of asking. In a report, so do the times of an unfinished job.
CLOCKED = {"at", "warning", "secondsSinceOutput", "secondsLeft"}
TIMELESS = ("id", "name", "root", "state", "opened", "failures")

# One process runs every command, since a start of Python costs far more than any of them.
DRIVER = """
import io, json, sys
from contextlib import redirect_stdout
from importlib.metadata import entry_points
[script] = entry_points(group="console_scripts", name="dunscaith")
main, printed = script.load(), {}
for command in sys.argv[1:]:
    sys.argv = ["dunscaith", *command.split(), "--json"]
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as out:
        try:
            main()
        except SystemExit as end:
            printed[command] = (end.code or 0, out.buffer.getvalue().decode())
print(json.dumps(printed))
"""


def answers(root, commands):
    """Return what each command says of the root, less what depends on the time or place."""
    nowhere = str(root.with_name("empty"))
    environment = {"PATH": nowhere, "HOME": nowhere, "DUNSCAITH_ROOT": str(root)}
    argv = [sys.executable, "-P", "-c", DRIVER, *commands]
    driver = subprocess.run(argv, env=environment, capture_output=True, text=True)
    assert driver.returncode == 0, driver.stderr
    return {
        command: steady(command, code, reworded(text).replace(str(root), "ROOT"))
        for command, (code, text) in json.loads(driver.stdout).items()
    }


def reworded(text):
    """Put text for people back into the words that the fixtures have."""
    return text.replace(" keeps running", " runs on").replace(" became ", " widened to ")


def steady(command, code, text):
    if command == "doctor":  # which fails for want of Slurm
        return [check for check in json.loads(text) if check["name"] == "records"]
    if command.startswith("logs"):
        said = [json.loads(line) for line in text.splitlines()]
    elif command.startswith("events"):
        said = json.loads(text)
    else:
        said = json.loads(text, object_hook=lambda o: {k: o[k] for k in o if k not in CLOCKED})
    if command == "report":
        jobs = [{key: job[key] for key in TIMELESS} for job in said["jobs"]]
        said = {"nodes": said["nodes"], "jobs": jobs}
    return {"code": code, "said": said}


def as_known(found, known):
    """Drop from `found` the fields that `known` lacks, since a later release may add some."""
    if isinstance(found, dict) and isinstance(known, dict):
        return {key: as_known(found[key], known[key]) for key in found if key in known}
    if isinstance(found, list) and isinstance(known, list) and len(found) == len(known):
        return list(map(as_known, found, known))
    return found


def ids_by_name(fixture):
    paths = sorted(fixture.glob("jobs/*/job.json"))
    stored = ((json.loads(path.read_text()), path.parent.name) for path in paths)
    return {job.get("job", job)["name"]: job_id for job, job_id in stored}


def stored_events(fixture, job_id):
    paths = sorted(fixture.glob(f"jobs/{job_id}/events/*.json"))
    return [json.loads(path.read_text()) for path in paths]
