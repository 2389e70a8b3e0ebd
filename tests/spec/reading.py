"""Reads a job file from text, as the commands do."""

import pytest

from dunscaith.errors import BadInputError
from dunscaith.spec.job import Job
from dunscaith.spec.load import read_job
from dunscaith.spec.reading.mistakes import PASTE
from dunscaith.spec.settings import Settings
from dunscaith_slurm import ADAPTER

SLURM = ADAPTER.namespace
SMALLEST = "command: [python, fit.py]\nnodes: 1\n"

EVERYTHING = """\
# Every key, and some text that is not ASCII.
name: größe 🚀
command: [torchrun, --nproc-per-node=4, fit.py, --lr, "0.1"]
env:
  TRACKING: offline
workDir: /projects/fit
nodes: 3
gpusPerNode: 4
procsPerNode: 4
timeLimit: 10h30m
checkpoint: s3://models/fit
recovery:
  rules:
    - on: [preempted, node-lost]
      action: requeue
      budget: 5
    - on: [time-limit]
      action: hold
      for: 45m
    - on: [out-of-memory]
      action: escalate
extensions:
  - namespace: slurm
    partition: batch
    memory: 1.5T
    exclude: ["gpu[01-04]"]
  - namespace: launch
    setup: |
      module load cuda
      source venv/bin/activate
  - namespace: resilience
    stopSignal: SIGUSR1
    grace: 5m
    stallAfter: 30m
    idleAfter: 1h
    spareNodes: 1
    nodeTimeout: 1m
    healthCheck: [nvidia-smi]
    growMemory: {factor: 1.5, max: 2T}
    fatalExitCodes: [2, 64]
    requireDone: true
    notify:
      on: [failed]
      urls: ["mailto://someone@example.invalid"]
"""


def read(text: str | bytes, name: str = "job.yaml", settings: Settings | None = None) -> Job:
    data = text.encode() if isinstance(text, str) else text
    return read_job(data, name, [SLURM], settings or Settings())


def refusal(
    text: str | bytes, name: str = "job.yaml", settings: Settings | None = None, with_paste=False
) -> str:
    with pytest.raises(BadInputError) as caught:
        read(text, name, settings)
    message = str(caught.value)
    assert message
    mistakes = message.partition(f"\njob file {name}: {PASTE}")[0]
    assert all(line.startswith(f"job file {name}: ") for line in mistakes.splitlines())
    return message if with_paste else mistakes


def extension(namespace: str, keys: str) -> str:
    return f"{SMALLEST}extensions: [{{namespace: {namespace}, {keys}}}]\n"


def rules(*each: str) -> str:
    return SMALLEST + "recovery:\n  rules:\n" + "".join(f"    - {{{rule}}}\n" for rule in each)
