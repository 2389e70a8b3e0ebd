"""Parses the options of sbatch and srun as their getopt does, and a script's #SBATCH lines."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dunscaith.frozen import frozen
from dunscaith.spec.reading.mistakes import Mistake, MistakesError, excerpt

# An entry is NAME or NAME,LETTER, and then = if it needs a value or ? if it may have one.
_COMMON = """
    account,A= acctg-freq= bb= bbf= begin,b= chdir,D= cluster-constraint= clusters,M= comment=
    constraint,C= contiguous core-spec,S= cores-per-socket= cpu-freq= cpus-per-gpu=
    cpus-per-task,c= deadline= delay-boot= dependency,d= distribution,m= error,e= exclude,x=
    exclusive? export= extra= extra-node-info,B= gid= gpu-bind= gpu-freq= gpus,G= gpus-per-node=
    gpus-per-socket= gpus-per-task= gres= gres-flags= hint= hold,H input,i= job-name,J= licenses,L=
    mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network=
    nice? no-kill,k? nodefile,F= nodelist,w= nodes,N= ntasks,n= ntasks-per-core= ntasks-per-gpu=
    ntasks-per-node= ntasks-per-socket= oom-kill-step? open-mode= output,o= overcommit,O
    oversubscribe,s partition,p= power= prefer= priority= profile= propagate? qos,q= quiet,Q reboot
    reservation= resv-ports? segment= signal= sockets-per-node= spread-job stepmgr switches=
    tasks-per-node= thread-spec= threads-per-core= time,t= time-min= tmp= tres-bind= tres-per-task=
    uid= use-min-nodes verbose,v wckey=
"""
_SBATCH = """
    array,a= batch= cluster= container= container-id= export-file= get-user-env? help,h ignore-pbs
    kill-on-invalid-dep= no-requeue parsable requeue? test-only usage version,V wait,W
    wait-all-nodes= wrap=
"""
# Left out are those with which srun's command is not run as it stands, on the node itself:
# --bcast, --container, --multi-prog, --pty and all that a site's plugins add.
_SRUN = """
    accel-bind= cpu-bind= cpu_bind= disable-status,X epilog= exact external-launcher immediate,I?
    jobid= kill-on-bad-exit,K? label,l mpi= overlap preserve-env,E prolog= quit-on-interrupt
    relative,r= slurmd-debug= task-epilog= task-prolog= threads,T= unbuffered,u wait,W= whole
"""
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "cpu_bind": "cpu-bind"}


@frozen
class Option:
    line: int
    name: str
    value: str | None

    def __str__(self) -> str:
        return f"--{self.name}" + ("" if self.value is None else f"={self.value}")


Options = dict[str, Option]
"""The last use of each option, by full name, in the order of those uses."""


class OptionTable:
    def __init__(self, table: str) -> None:
        rows = re.findall(r"([\w-]+)(?:,(\w))?([=?]?)", table)
        self._takes: Mapping[str, str] = {name: takes for name, _, takes in rows}
        self._letters: Mapping[str, str] = {letter: name for name, letter, _ in rows if letter}

    def spellings(self) -> dict[str, str]:
        """Map each --name and -letter to "=" if it needs a value, "?" if it may have one, or ""."""
        letters = {f"-{letter}": self._takes[name] for letter, name in self._letters.items()}
        return letters | {f"--{name}": takes for name, takes in self._takes.items()}

    def read(self, arguments: Sequence[tuple[int, str]], at: int = 0) -> tuple[Options, int]:
        """Parse the options from position `at`, and return them with the position after them.

        Each argument comes with the number of its line in the script.
        """
        options: Options = {}
        while at < len(arguments) and re.match("--?[^-]", arguments[at][1]):
            (line, argument), at = arguments[at], at + 1
            for name, value in self._split(argument):
                if value is None and self._takes.get(name) == "=" and at < len(arguments):
                    value, at = arguments[at][1], at + 1
                option = Option(line, _ALIASES.get(name, name), value)
                earlier = options.pop(option.name, None)
                if earlier and option.name == "mail-type":  # the only one that adds up
                    option = replace(option, value=f"{earlier.value},{value}")
                options[option.name] = option
        return options, at

    def needs_value(self, name: str) -> bool:
        return self._takes.get(name) == "="

    def _split(self, argument: str) -> Iterator[tuple[str, str | None]]:
        if argument.startswith("--"):
            spelt, equals, value = argument[2:].partition("=")
            meant = [name for name in self._takes if name.startswith(spelt)]
            yield meant[0] if len(meant) == 1 else spelt, value if equals else None
            return
        for at, letter in enumerate(argument[1:], 2):
            name = self._letters.get(letter, letter)
            takes_rest = self._takes.get(name, "?")
            yield name, argument[at:] or None if takes_rest else None
            if takes_rest:
                return


SBATCH, SRUN = OptionTable(_COMMON + _SBATCH), OptionTable(_COMMON + _SRUN)


def read_options(text: str) -> Options:
    """Return the options of a script's #SBATCH lines. Raise MistakesError for what is no option."""
    header = list(_header(text))
    arguments = [(number, each) for number, line in header for each in _arguments(number, line)]
    options, at = SBATCH.read(arguments)
    if at < len(arguments):
        raise MistakesError(_stray(*arguments[at]))
    for option in options.values():
        if SBATCH.needs_value(option.name) and option.value is None:
            raise MistakesError(Mistake(option.line, f"{option} needs a value"))
    for number, line in () if options.pop("ignore-pbs", None) else header:
        if line.startswith(("#PBS", "#BSUB")):
            remedy = "write it as #SBATCH, or add #SBATCH --ignore-pbs"
            raise MistakesError(Mistake(number, f"this line is for another scheduler; {remedy}"))
    return options


def _header(text: str) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines before the first command, which are all that sbatch reads."""
    for number, line in enumerate(text.split("\n"), 1):
        if not re.match(r"\s*(#|$)", line, re.ASCII):
            return
        yield number, line


def _arguments(number: int, line: str) -> list[str]:
    if not line.startswith(("#SBATCH", "#SLURM ")):
        return []
    reader = shlex.shlex(line[len("#SBATCH") :], posix=True)
    reader.whitespace_split, reader.escapedquotes = True, "'\""
    try:
        arguments = list(reader)
    except ValueError:
        raise MistakesError(Mistake(number, "a quote is left open; close it")) from None
    if any("\N{NO-BREAK SPACE}" in each for each in arguments):
        raise MistakesError(Mistake(number, "a no-break space parts no words; type a plain space"))
    return arguments


def _stray(number: int, argument: str) -> Mistake:
    if argument.lower() in ("hetjob", "packjob", ":"):
        remedy = "write a job file with a role for each component"
        return Mistake(number, f"a heterogeneous script cannot be submitted; {remedy}")
    remedy = "quote a value that has a space, and start a comment with #"
    return Mistake(number, f"{excerpt(argument)} is no option of sbatch's; {remedy}")
