"""Recognise what lies under a checkpoint and is no save: half a save, a log or a tracker's file.

Whatever is in doubt counts as a save. So a tracker's directory is not left out whole, since
Lightning and many scripts save there, and a word such as "tmp" inside a name is not enough.
"""

import os
import re

# Each pattern is searched for in "/" and the path below the checkpoint.
_HALF_A_SAVE = (
    r"/\.saving(-[-0-9a-f]+)?$",
    r"/_?incomplete\d*-(checkpoint-\d+|step-\d+|[^/]*\.ckpt)$",
    r"/(tmp|temp|incomplete|partial)[-_](checkpoint|ckpt|step)[-_]?\d+$",
    r"\.(tmp|temp|part|partial|incomplete|inprogress|unfinished)$",
    # With a process id or random letters, as atomic writers, Orbax and TensorFlow make them.
    r"\.tmp[-.]?\d+$|/\.tmp\w*$|/tmp(?=[a-z_]*\d)[a-z0-9_]{8}$|\.tempstate\d+$",
    r"\.orbax-checkpoint-tmp[-\d]*$|/ckpt-\d+_temp$|\.ckpt-unfinished$",
)
_WANDB_RUN = r"/(offline-)?run-\d{8}_\d{6}-[^/]+"
_MLFLOW_RUN = r"/[0-9a-f]{32}"
_BOOKKEEPING = (
    r"/events\.out\.tfevents\.[^/]*$|/plugins/profile$|\.pt\.trace\.json(\.gz)?$",
    r"/hparams\.yaml$|/\.hydra$|/\.dunscaith(\.json|-[^/]+)$",
    r"\.wandb(\.synced)?$|/wandb/(latest-run|settings|wandb-resume\.json)$",
    _WANDB_RUN + r"/(logs|tmp|files/(media|code|wandb[-_][^/]*\.(json|jsonl)|diff[^/]*\.patch))$",
    _WANDB_RUN + r"/files/(config\.yaml|requirements\.txt|conda-environment\.yaml)$",
    _MLFLOW_RUN + r"/(metrics|params|tags|inputs|outputs|meta\.yaml)$",
    r"/mlruns/\d+/(meta\.yaml|tags|datasets)$|/mlflow\.db(-\w+)?$",
    r"/\.(aim|neptune|cometml-runs)$|/dvclive/(plots|metrics\.json|params\.yaml|report\.\w+)$",
    r"/_kept-\w+$|/\.sweep-\w+\.\d+$|/\.nfs[0-9a-f]{8,}$|/__pycache__$|\.(lock|pid)$",
)
_LOGS = (
    r"\.(log|err|stdout|stderr)(\.[-\d_]+)?$|/(slurm|nohup|train|job|run|log|std)[^/]*\.out$",
    r"/(log|std(out|err))([-_.]?(rank)?[-_]?\d+)?(\.txt)?$",
    r"[/_.-](logs?|metrics|history|loss(es)?)([-_.][^/]*)?\.(csv|tsv|jsonl)$",
    r"[/_.-](logs?|metrics|loss(es)?)([-_.][^/]*)?\.txt$|[/_.-](logs?|metrics)\.json$",
    r"/(progress|training|monitor)\.(csv|tsv|jsonl)$",
    r"/logs?/[^/]*\.(txt|csv|tsv|jsonl)$",
)
_LEFT_OUT, _LOG = (re.compile("|".join(each)) for each in (_HALF_A_SAVE + _BOOKKEEPING, _LOGS))
# Trainer keeps this in a checkpoint until the rest has been written.
UNFINISHED_MARK = "checkpoint-is-incomplete.txt"
# The bytes that are read of a file that is named like a log.
SAMPLE = 512


def is_left_out(path: str) -> bool:
    """Say whether a file is no save, or nothing in a directory is."""
    return _LEFT_OUT.search(path) is not None


def is_log(root: str, path: str) -> bool:
    """Say whether a regular file is named like a log and starts as text, as weights do not."""
    if not _LOG.search(path):
        return False
    with open(os.open(root + path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        start = file.read(SAMPLE)
    return b"\0" not in start and not start.startswith(b"\x80")  # a pickle's first byte
