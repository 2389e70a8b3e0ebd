"""Finds a launcher among a command's words, and takes its hand-made rendezvous out."""

from collections.abc import Sequence
from dataclasses import dataclass

from dunscaith.spec import torchrun
from dunscaith.spec.launchers import find_call
from dunscaith_slurm.importing.expansion import HOLE, hole

# In the order of a launcher's own flags for them.
SUPPLIED = ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT")

_OLD_MODULE = "torch.distributed.launch"
_SUPPLIED_FLAGS = {
    *("nnodes", "node_rank", "master_addr", "master_port", "standalone", "local_addr"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "num_machines", "machine_rank"),
    *("main_process_ip", "main_process_port", "deepspeed_multinode_launcher", "num_nodes"),
    *("hostfile", "launcher", "launcher_args", "force_multi", "no_ssh", "no_ssh_check"),
}
_OWN_FLAGS = {
    "torchrun": ("nnodes", "node_rank", "master_addr", "master_port"),
    "accelerate": ("num_machines", "machine_rank", "main_process_ip", "main_process_port"),
}


@dataclass(frozen=True)
class Flag:
    """The name has underscores."""

    name: str
    value: str
    span: range


@dataclass(frozen=True)
class Launcher:
    name: str
    # Whether dunscaith knows it for a launcher, when no shell stands before it.
    is_known: bool
    flags_at: int
    flags: tuple[Flag, ...]

    def value(self, *names: str) -> str | None:
        return next((each.value for each in reversed(self.flags) if each.name in names), None)


def find_launcher(words: Sequence[str]) -> Launcher | None:
    """It may stand behind another program, such as `uv run` or `apptainer exec`."""
    for at in range(min(len(words), 100)):
        rest = words[at:]
        if call := find_call(rest):
            starts = [
                i for i in call.words if call.words.get(i - 1) != call.words[i] or _is_flag(rest[i])
            ]
            ends = [*starts[1:], call.start + len(call.words)]
            flags = (
                _flag(call.words[i], words, at + i, at + j)
                for i, j in zip(starts, ends, strict=False)
            )
            return Launcher(call.grammar.name, not at, at + call.start, tuple(flags))
        module, start = torchrun.find_module(rest) or ("", 0)
        if start := start if module == _OLD_MODULE else torchrun.find_arguments(rest) or 0:
            is_known = not at and module != _OLD_MODULE
            return Launcher("torchrun", is_known, at + start, _torchrun_flags(words, at + start))
    return None


def without_rendezvous(words: Sequence[str], launcher: Launcher) -> tuple[list[str], list[str]]:
    """The words that are left, and the flags that went."""
    # A role that is made from the host's name only labels lines, and each rank has its own log.
    gone = [
        flag
        for flag in launcher.flags
        if flag.name in _SUPPLIED_FLAGS or (flag.name == "role" and HOLE.search(flag.value))
    ]
    places = {at for flag in gone for at in flag.span}
    kept = [word for at, word in enumerate(words) if at not in places]
    return kept, [words[flag.span[0]].partition("=")[0] for flag in gone]


def wired_by_hand(words: Sequence[str], launcher: Launcher, nodes: int) -> list[str]:
    """For a launcher that dunscaith does not see, and that its PET_* variables do not reach."""
    values = (str(nodes), *(hole(f"${name}") for name in SUPPLIED))
    flags = [f"--{n}={v}" for n, v in zip(_OWN_FLAGS[launcher.name], values, strict=True)]
    if launcher.name == "accelerate":
        flags.append("--deepspeed_multinode_launcher=standard")
    return [*words[: launcher.flags_at], *flags, *words[launcher.flags_at :]]


def _is_flag(word: str) -> bool:
    return word.startswith("--")


def _flag(name: str, words: Sequence[str], start: int, end: int) -> Flag:
    value = words[start + 1] if end > start + 1 else words[start].partition("=")[2]
    return Flag(name.replace("-", "_"), value, range(start, end))


def _torchrun_flags(words: Sequence[str], at: int) -> tuple[Flag, ...]:
    """One at a time, so that a flag that is unknown or is given twice hides no other."""
    flags = []
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        try:
            read = torchrun.read_arguments([*words[at : at + 1], "value", "script"], 0)
            name, width = next(reversed(list(read.flags)), ""), read.script_at
        except torchrun.CommandError:
            name, width = "", 1
        flags.append(_flag(name, words, at, min(at + max(width, 1), len(words))))
        at += max(width, 1)
    return tuple(flags)
