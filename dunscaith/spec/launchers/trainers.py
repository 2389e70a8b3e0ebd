"""Plans the commands that start their own workers: `trl sft` and `llamafactory-cli train`.

Neither may be given a rank, since it would join the process group before its workers do.
"""

from dataclasses import replace

from dunscaith.spec.launchers import accelerate
from dunscaith.spec.launchers.parser import Call, CommandError, Flag
from dunscaith.spec.launchers.plan import Counts, Launcher, LaunchPlan, Torchrun

TRL_TRAINERS = ("sft", "dpo", "grpo", "kto", "rloo", "reward", "distillation")
LLAMA_FACTORY = "llamafactory"
LLAMA_FACTORY_PROGRAMS = ("llamafactory-cli", "lmf")
OWN_AGENT = Torchrun(program_at=None, wraps_workers=False, restarts=False, c10d=False)


def plan(command: tuple[str, ...], counts: Counts) -> LaunchPlan | None:
    """Return None for any other command. Raise CommandError if its flags contradict the job."""
    program, action = command[0].rpartition("/")[2], command[1:2]
    alone = LaunchPlan(command, 1, counts.workers, OWN_AGENT, None, not counts.procs_per_node)
    if program == "trl" and action and action[0] in TRL_TRAINERS:
        return _plan_trl(_read_flags(command), counts, alone)
    if program in LLAMA_FACTORY_PROGRAMS and action == ("train",):
        is_several = counts.nodes * counts.workers > 1
        return replace(alone, launcher=Launcher(LLAMA_FACTORY, 2)) if is_several else None
    return None


def _plan_trl(call: Call, counts: Counts, alone: LaunchPlan) -> LaunchPlan:
    """TRL passes the flags that it does not know to `accelerate launch`, or else to torchrun."""
    if flag := call.find("nnodes", "node_rank", "master_addr", "rdzv_endpoint"):
        if counts.nodes > 1:
            remedy = f"remove it, since dunscaith connects the {counts.nodes} nodes itself"
            raise CommandError({flag.at: remedy})
        return alone
    if call.has("nproc_per_node") or not (planned := accelerate.plan(call, counts)):
        return alone  # torchrun reads the rest from its variables
    if planned.launcher is None or not call.has("accelerate_config"):
        return planned
    # That may be the name of one of TRL's own files, which all have a way to distribute.
    total = counts.nodes * planned.workers_per_node
    command = replace(call, argv=planned.command).with_flags({"num_processes": total})
    is_counted = not planned.launcher.supplies_count
    launcher = replace(planned.launcher, supplies_mode=False, supplies_count=False)
    return replace(planned, command=planned.command if is_counted else command, launcher=launcher)


def _read_flags(command: tuple[str, ...]) -> Call:
    """Read the long flags, which are the trainer's and the launcher's in any order."""
    flags = []
    for at, argument in enumerate(command):
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            following = "".join(command[at + 1 : at + 2])
            flags.append(
                Flag(name.replace("-", "_"), value if equals else following, range(at, at + 1))
            )
    return Call(accelerate.GRAMMAR, command, 2, len(command), tuple(flags))
