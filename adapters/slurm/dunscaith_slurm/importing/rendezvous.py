"""Finds the launcher in an imported command, and removes its hand-written rendezvous flags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dunscaith.spec.launchers import accelerate, deepspeed, torchrun
from dunscaith.spec.launchers.parser import Call, parse
from dunscaith_slurm.importing.expansion import HOLE, hole

# The variables that dunscaith sets, in the order of `_OWN_FLAGS` after the count of nodes.
SUPPLIED = ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT")

# torchrun's predecessor, which has the same flags but which `submit` does not recognise.
_OLD_TORCHRUN = replace(torchrun.GRAMMAR, programs={}, modules={"torch.distributed.launch": ()})
_GRAMMARS = (accelerate.GRAMMAR, deepspeed.GRAMMAR, torchrun.GRAMMAR, _OLD_TORCHRUN)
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
class Launcher:
    """A launcher within a command. The positions in `call` count from the launcher's program."""

    call: Call
    # The number of arguments before the launcher, such as those of `uv run` or `apptainer exec`.
    offset: int

    @property
    def name(self) -> str:
        return self.call.grammar.launcher

    @property
    def flags_at(self) -> int:
        return self.offset + self.call.start

    @property
    def is_recognised(self) -> bool:
        """Tell whether `submit` would recognise the launcher, provided that no shell runs it."""
        return not self.offset and self.call.grammar is not _OLD_TORCHRUN


def find_launcher(argv: Sequence[str]) -> Launcher | None:
    for offset in range(min(len(argv), 100)):
        for grammar in _GRAMMARS:
            call = parse(grammar, argv[offset:])
            if call and (grammar.launcher == "torchrun" or call.end < len(call.argv)):
                return Launcher(call, offset)
    return None


def without_rendezvous(argv: Sequence[str], launcher: Launcher) -> tuple[list[str], list[str]]:
    """Return the command without its rendezvous flags, and those flags as they were spelt."""
    # A --role that is made from the host's name only labels lines, and each rank has its own log.
    removed = [
        flag
        for flag in launcher.call.flags
        if flag.name in _SUPPLIED_FLAGS or (flag.name == "role" and HOLE.search(flag.value))
    ]
    positions = {launcher.offset + at for flag in removed for at in flag.span}
    kept = [argument for at, argument in enumerate(argv) if at not in positions]
    return kept, [launcher.call.argv[flag.at].partition("=")[0] for flag in removed]


def with_rendezvous(argv: Sequence[str], launcher: Launcher, nodes: int) -> list[str]:
    """Add rendezvous flags for a launcher that neither `submit` nor the PET_* variables reach."""
    values = (str(nodes), *(hole(f"${name}") for name in SUPPLIED))
    flags = [f"--{n}={v}" for n, v in zip(_OWN_FLAGS[launcher.name], values, strict=True)]
    if launcher.name == "accelerate":
        flags.append("--deepspeed_multinode_launcher=standard")
    return [*argv[: launcher.flags_at], *flags, *argv[launcher.flags_at :]]
