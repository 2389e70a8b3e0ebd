"""Finds `accelerate launch` or `deepspeed` in a command, and reads its flags as its parser does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dunscaith.spec.torchrun import Flag, find_module


@dataclass(frozen=True)
class Grammar:
    """Names have underscores. A flag that is no switch takes a value."""

    name: str
    switches: frozenset[str]
    aliases: Mapping[str, str]
    # The flags with a value, for a parser that takes abbreviations.
    valued: frozenset[str] = field(default_factory=frozenset)

    def full_name(self, spelt: str) -> str:
        name = spelt.replace("-", "_")
        known = self.switches | self.valued if self.valued else frozenset()
        matches = {self.aliases.get(each, each) for each in known if each.startswith(name)}
        is_short = len(matches) == 1 and name not in known
        return matches.pop() if is_short else self.aliases.get(name, name)


# The flags of accelerate 1.16, and two switches that it has dropped.
ACCELERATE = Grammar(
    "accelerate",
    frozenset(
        {
            *("cpu", "debug", "downcast_bf16", "dynamo_use_dynamic", "dynamo_use_fullgraph"),
            *("dynamo_use_regional_compilation", "enable_cpu_affinity", "help", "ipex", "module"),
            *("fp8_use_autocast_during_eval", "multi_gpu", "no_python", "no_tpu_cluster", "quiet"),
            *("same_network", "tpu", "tpu_cluster", "tpu_use_sudo", "use_deepspeed", "use_fsdp"),
            *("use_megatron_lm", "use_parallelism_config", "use_xpu"),
        }
    ),
    {"h": "help", "m": "module", "q": "quiet", "t": "tee"},
)
# The flags of DeepSpeed 0.20, and those of its elastic training, which it has dropped.
DEEPSPEED = Grammar(
    "deepspeed",
    frozenset(
        {
            *("bind_cores_to_rank", "elastic_training", "force_multi", "help", "module"),
            *("no_local_rank", "no_python", "no_ssh", "no_ssh_check", "quiet", "save_pid"),
        }
    ),
    {"h": "help", "H": "hostfile", "i": "include", "e": "exclude", "q": "quiet"}
    | {"num_accelerators": "num_gpus"},
    frozenset(
        {
            *("autotuning", "bind_core_list", "enable_each_rank_log", "exclude", "hostfile"),
            *("include", "launcher", "launcher_args", "log_level", "master_addr", "master_port"),
            *("max_elastic_nodes", "min_elastic_nodes", "node_rank", "num_accelerators"),
            *("num_gpus", "num_nodes", "ssh_port", "venv_script"),
        }
    ),
)

# By the name of a program or of a module: its launcher, and the words that must come next.
_ENTRIES: dict[str, tuple[Grammar, tuple[str, ...]]] = {
    **dict.fromkeys(
        ("accelerate", "accelerate.commands.accelerate_cli"), (ACCELERATE, ("launch",))
    ),
    **dict.fromkeys(("accelerate-launch", "accelerate.commands.launch"), (ACCELERATE, ())),
    **dict.fromkeys(
        ("deepspeed", "deepspeed.pt", "ds", "deepspeed.launcher.runner"), (DEEPSPEED, ())
    ),
}


@dataclass(frozen=True)
class Call:
    """`flags` has the last use of each flag, and `words` the flag that each position belongs to."""

    grammar: Grammar
    start: int
    flags: Mapping[str, Flag]
    words: Mapping[int, str]

    def value(self, name: str) -> str:
        return self.flags[name].value if name in self.flags else ""


def find_call(command: Sequence[str]) -> Call | None:
    """None for any other command, and for one that names no script."""
    name, start = find_module(command) or (command[0].rpartition("/")[2], 1)
    if name not in _ENTRIES:
        return None
    grammar, verb = _ENTRIES[name]
    if tuple(command[start : start + len(verb)]) != verb:
        return None
    return _read(command, start + len(verb), grammar)


def _read(command: Sequence[str], start: int, grammar: Grammar) -> Call | None:
    """Stops at the script, whose own flags are no concern of the launcher's."""
    flags, words, at = dict[str, Flag](), dict[int, str](), start
    while at < len(command) and command[at].startswith("-") and command[at] not in ("-", "--"):
        name, value = _split(command[at], grammar)
        width = 1 if name in grammar.switches or value is not None else 2
        flags[name] = Flag(at, "".join(command[at + 1 : at + width]) or value or "")
        words |= dict.fromkeys(range(at, at + width), name)
        at += width
    return Call(grammar, start, flags, words) if at < len(command) else None


def _split(word: str, grammar: Grammar) -> tuple[str, str | None]:
    """A flag's full name, and the value that is joined to it."""
    if not word.startswith("--"):
        return grammar.aliases.get(word[1], word), word[2:].removeprefix("=") or None
    spelt, equals, value = word[2:].partition("=")
    return grammar.full_name(spelt), value if equals else None
