"""The launch, resilience and slurm extensions, and how their models are stored."""

import json
from datetime import timedelta

import pytest
from pydantic import BaseModel

from dunscaith.spec.extensions import Resilience
from dunscaith.spec.launch import Launch
from dunscaith.spec.rules import Rule
from dunscaith_slurm.options import SlurmSettings
from tests.spec.reading import EVERYTHING, SMALLEST, extension, read, refusal


def slurm(keys: str) -> SlurmSettings:
    return read(extension("slurm", keys)).options["slurm"]


def test_every_namespace_has_its_defaults():
    job = read(SMALLEST)
    assert (job.launch, job.resilience) == (Launch(), Resilience())
    assert job.options == {"slurm": SlurmSettings()}


def test_setup_is_lines_of_text_or_a_list():
    lines = ("module load cuda", "source venv/bin/activate")
    assert read(EVERYTHING).launch.setup == lines
    assert read(extension("launch", f"setup: {json.dumps(lines)}")).launch.setup == lines


def test_every_resilience_key():
    assert read(EVERYTHING).resilience.model_dump(mode="json") == {
        "stopSignal": "SIGUSR1",
        "grace": "5m",
        "stallAfter": "30m",
        "idleAfter": "1h",
        "spareNodes": 1,
        "nodeTimeout": "1m",
        "healthCheck": ["nvidia-smi"],
        "growMemory": {"factor": 1.5, "max": "2T"},
        "fatalExitCodes": [2, 64],
        "notify": {"on": ["failed"], "command": [], "urls": ["mailto://someone@example.invalid"]},
        "requireDone": True,
        "attemptsWithoutProgress": None,
        "preload": [],
        "hooks": True,
        "resumeArgs": [],
        "rescue": None,
        "saveEvery": None,
    }


@pytest.mark.parametrize("checkpoint", ["", "checkpoint: s3://models/fit"], ids=["none", "bucket"])
def test_without_the_hooks_progress_is_seen_only_in_a_local_checkpoint(checkpoint):
    assert read(extension("resilience", "attemptsWithoutProgress: 3") + checkpoint).resilience.hooks
    text = extension("resilience", "attemptsWithoutProgress: 3, hooks: false")
    assert "attemptsWithoutProgress is 3; set checkpoint to" in refusal(text + checkpoint)
    assert read(text + "checkpoint: /saves").resilience.attempts_without_progress == 3


def test_the_warning_comes_after_the_start():
    text = extension("resilience", "grace: 10m")
    assert "the stop signal comes 10m before the limit" in refusal(text + "timeLimit: 10m")
    assert read(text + "timeLimit: 10m1s").file.time_limit == timedelta(seconds=601)
    assert read(text + "timeLimit: 0s").resilience.grace == timedelta(minutes=10)


@pytest.mark.parametrize("given", ["[a, b]", "'a,b'", "['a,b']"])
def test_partitions_are_a_list_or_as_slurm_writes_them(given):
    assert slurm(f"partition: {given}").partition == "a,b"


@pytest.mark.parametrize("given", ["[]", "[a, '']", "[a, [b]]"])
def test_a_list_of_partitions_has_only_names(given):
    assert "list the names of one or more" in refusal(extension("slurm", f"partition: {given}"))


@pytest.mark.parametrize("given", ["[torch/nn]", "['import torch']", "[torch.]", "['']"])
def test_preload_has_only_names_of_modules(given):
    assert "/preload/0" in refusal(extension("resilience", f"preload: {given}"))


def test_every_slurm_key():
    keys = {
        "partition": "a,b",
        "account": "lab",
        "qos": "high",
        "reservation": "night",
        "constraint": "h100&ib",
        "gpuType": "h100",
        "exclude": ["n1", "gpu[01-04,07]"],
        "cpusPerNode": 32,
        "memory": "4G",
        "exclusive": True,
        "nice": 10,
        "sbatchArgs": ["--mail-type=END"],
        "srunArgs": ["--cpu-bind=none"],
    }
    assert slurm(json.dumps(keys)[1:-1]).model_dump(mode="json", exclude_unset=True) == keys


@pytest.mark.parametrize(
    ("size", "mebibytes"),
    [("512M", 512), ("4G", 4096), ("4GiB", 4096), ("4 gb", 4096), ("1.5T", 1572864), ("0.1M", 1)],
)
def test_sizes(size, mebibytes):
    assert slurm(f"memory: {size}").memory == mebibytes


@pytest.mark.parametrize("written", ["all", "0", '"0"'])
def test_all_of_a_nodes_memory(written):
    assert slurm(f"memory: {written}").memory == "all"


@pytest.mark.parametrize(
    "option", ["--time-min=10", "--mem-per-gpu=4G", "--gpus=2", "--exclusive=user", "--contiguous"]
)
def test_an_option_that_only_resembles_a_reserved_one_is_passed(option):
    assert slurm(f"sbatchArgs: [{option}]").sbatch_args == (option,)


@pytest.mark.parametrize(
    "option",
    [
        *("--job-name=a", "--job=a", "-Ja", "--requeue", "--no-requeue", "--no-req", "--array=1-4"),
        *("--output=a", "--out=a", "--error=a", "--export=ALL", "--export-file=a", "--wrap=a"),
        *("--nodes=2", "--time=5", "--hold", "--clusters=b", "--comment a", ":", "script.sh"),
    ],
)
def test_sbatch_args_cannot_override_what_the_guarantees_rest_on(option):
    assert f'/sbatchArgs/0 is "{option}"' in refusal(
        extension("slurm", f"sbatchArgs: ['{option}']")
    )


BAD_KEYS = [
    ("launch", "launcher: mpirun", "/launcher is \"mpirun\"; write 'torchrun'"),
    ("launch", "setup: [1]", "/setup/0 is 1; quote it"),
    ("launch", 'setup: "a\\n\\0"', "remove the NUL"),
    ("launch", "grace: 1m", 'unknown object member name "grace"'),
    ("resilience", "stop_signal: SIGINT", 'did you mean "stopSignal"?'),
    ("resilience", "stopSignal: USR1", "a signal's full name"),
    ("resilience", "stopSignal: 10", "a signal's full name"),
    ("resilience", "stopSignal: SIGKILL", "that a program can catch"),
    ("resilience", "grace: 0s", "at least 1s"),
    ("resilience", "nodeTimeout: 1s", "at least 2s"),
    ("resilience", "stallAfter: 600", "a bare number"),
    ("resilience", "healthCheck: nvidia-smi -L", "write a list"),
    ("resilience", "growMemory: {factor: 1, max: 1G}", "/factor is 1; write a number greater"),
    ("resilience", "growMemory: {factor: .inf, max: 1G}", "/factor is .inf"),
    ("resilience", "growMemory: {factor: 1e999, max: 1G}", "a finite number"),
    ("resilience", "growMemory: {factor: 2}", "/growMemory/max is missing"),
    ("resilience", "growMemory: {factor: 2, max: 1G, min: 1G}", "the keys here are factor, max"),
    ("resilience", "fatalExitCodes: [0]", "at least 1"),
    ("resilience", "fatalExitCodes: [256]", "at most 255"),
    ("resilience", "notify: {on: [failed]}", "give it a command, urls or both"),
    ("resilience", "notify: {on: [faild], command: [a]}", 'did you mean "failed"?'),
    ("resilience", "notify: {urls: [address]}", "/notify/urls/0 is not valid; write an Apprise"),
    ("slurm", "queue: a", '/extensions/0/queue: unknown object member name "queue"'),
    ("slurm", "gpuRequest: none", "move it to the settings file"),
    ("slurm", "account: 1234", "/account is 1234; quote it"),
    ("slurm", "partition: ''", "give it a value"),
    ("slurm", 'partition: "a\\n#SBATCH --hold"', "control or invisible characters"),
    ("slurm", "memory: 4096", "a bare number is ambiguous"),
    ("slurm", "memory: 0G", "more than zero"),
    ("slurm", "memory: 4X", "write a size with its unit"),
    ("slurm", "exclusive: yes", "write true or false"),
    ("slurm", "cpusPerNode: 0", "at least 1"),
    ("slurm", "exclude: /etc/hosts", "write a node's name"),
    ("slurm", "sbatchArgs: --contiguous", "write a list"),
    ("slurm", "sbatchArgs: [--mem=4G]", "use the memory key"),
    ("slurm", "sbatchArgs: [--mem=0]", "write memory: all"),
    ("slurm", "memory: false", "or all for the whole"),
    ("slurm", "srunArgs: [--ntasks=2]", "use the procsPerNode key"),
    ("slurm", "srunArgs: [--label]", "must be the one to control --label"),
]


@pytest.mark.parametrize(("namespace", "keys", "message"), BAD_KEYS)
def test_a_bad_key(namespace, keys, message):
    (said,) = refusal(extension(namespace, keys)).splitlines()
    assert message in said
    assert "line 3: /extensions/0/" in said


class Stored(BaseModel):
    launch: Launch
    resilience: Resilience
    rules: tuple[Rule, ...]
    slurm: SlurmSettings


@pytest.mark.parametrize("by_alias", [None, True, False])
@pytest.mark.parametrize("text", [SMALLEST, EVERYTHING], ids=["defaults", "everything"])
def test_the_models_survive_being_stored(text, by_alias):
    job = read(text)
    parts = (job.launch, job.resilience, job.options["slurm"], *job.file.recovery.rules)
    whole = Stored(launch=parts[0], resilience=parts[1], slurm=parts[2], rules=parts[3:])
    for model in (whole, *parts):
        assert model.model_validate_json(model.model_dump_json(by_alias=by_alias)) == model
        assert model.model_validate(model.model_dump(mode="json", by_alias=by_alias)) == model


def test_secrets_are_not_in_a_repr():
    shown = repr(read(EVERYTHING))
    assert "offline" not in shown
    assert "mailto" not in shown


@pytest.mark.parametrize(
    ("written", "seconds"), [("off", 0), ("false", 0), ("0", 0), ("20m", 1200)]
)
def test_saves_by_the_clock_are_set_or_turned_off(written, seconds):
    job = read(extension("resilience", f"saveEvery: {written}"))
    assert job.resilience.save_every == timedelta(seconds=seconds)
