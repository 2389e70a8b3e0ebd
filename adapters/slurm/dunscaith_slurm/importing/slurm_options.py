"""Parses the options of sbatch and srun as their getopt does, and a script's #SBATCH lines."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dunscaith_slurm.importing.builder import DraftBuilder, quoted

# An entry is NAME or NAME,LETTER, and then = if it needs a value or ? if it may have one.
_COMMON = """
    account,A= acctg-freq= bb= bbf= begin,b= chdir,D= cluster-constraint= clusters,M= comment=
    constraint,C= container= container-id= contiguous core-spec,S= cores-per-socket= cpu-freq=
    cpus-per-gpu= cpus-per-task,c= deadline= delay-boot= dependency,d= distribution,m= error,e=
    exclude,x= exclusive? export= extra= extra-node-info,B= gid= gpu-bind= gpu-freq= gpus,G=
    gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= help,h hint= hold,H input,i=
    job-name,J= licenses,L= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu=
    mem-per-gpu= mincpus= network= nice? no-kill,k? nodefile,F= nodelist,w= nodes,N= ntasks,n=
    ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= oom-kill-step? open-mode=
    output,o= overcommit,O oversubscribe,s partition,p= power= prefer= priority= profile= propagate?
    qos,q= quiet,Q reboot reservation= resv-ports? segment= signal= sockets-per-node= spread-job
    stepmgr switches= tasks-per-node= test-only thread-spec= threads-per-core= time,t= time-min=
    tmp= tres-bind= tres-per-task= uid= usage use-min-nodes verbose,v version,V wckey=
"""
_SBATCH = """
    array,a= batch= cluster= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue
    parsable requeue? wait,W wait-all-nodes= wrap=
"""
_SRUN = """
    bcast? compress? container-image= container-mounts= container-name= container-workdir=
    container-env= cpu-bind= cpu_bind= disable-status,X environment= epilog= exact het-group=
    immediate,I? jobid= kill-on-bad-exit,K? label,l mpi= multi-prog overlap preserve-env,E prolog=
    pty? relative,r= slurmd-debug= task-epilog= task-prolog= threads,T= unbuffered,u wait,W=
"""
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "cpu_bind": "cpu-bind"}


@dataclass(frozen=True)
class Option:
    line: int
    name: str
    value: str | None

    def __str__(self) -> str:
        return f"--{self.name}" + ("" if self.value is None else f"={self.value}")


Options = dict[str, Option]
"""The last use of each option, by full name. The code that converts an option removes it."""


class OptionTable:
    def __init__(self, table: str) -> None:
        rows = re.findall(r"([\w-]+)(?:,(\w))?([=?]?)", table)
        self._takes: Mapping[str, str] = {name: takes for name, _, takes in rows}
        self._letters: Mapping[str, str] = {letter: name for name, letter, _ in rows if letter}

    def knows(self, name: str) -> bool:
        return name in self._takes

    def read(self, arguments: Sequence[tuple[int, str]], at: int = 0) -> tuple[Options, int]:
        """Parse the options from position `at`, and return them with the position after them.

        Each argument comes with the number of its line in the script.
        """
        options = {}
        while at < len(arguments) and re.match("--?[^-]", arguments[at][1]):
            (line, argument), at = arguments[at], at + 1
            for name, value in self._split(argument):
                if value is None and self._takes.get(name) == "=" and at < len(arguments):
                    value, at = arguments[at][1], at + 1
                name = _ALIASES.get(name, name)
                options[name] = Option(line, name, value)
        return options, at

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


def read_directives(text: str, draft: DraftBuilder) -> Options:
    arguments, options, at = list(_directive_arguments(text, draft)), Options(), 0
    while at < len(arguments):
        found, at = SBATCH.read(arguments, at)
        options |= found
        line, argument = arguments[at] if at < len(arguments) else (0, "")
        if argument.lower() in ("hetjob", "packjob", ":"):
            remedy = "only the first component is imported; write each as one of `roles`"
            draft.note(line, f"this is a heterogeneous job, and {remedy}", edit=True)
            break
        if argument:
            draft.note(
                line, f"{quoted(argument)} is no option of sbatch's, and is left out", edit=True
            )
        at += 1
    return options


def _directive_arguments(text: str, draft: DraftBuilder) -> Iterator[tuple[int, str]]:
    has_begun = False
    for number, line in enumerate(text.split("\n"), 1):
        has_begun |= not re.match(r"\s*(#|$)", line)
        if re.match(r"\s*#SBATCH\s+\S", line) and (has_begun or line[0] != "#"):
            place = "after the first command" if has_begun else "that is indented"
            draft.note(number, f"{quoted(line)} is left out, since sbatch ignores a line {place}")
        elif not has_begun and line.startswith(("#PBS", "#BSUB", "#SLURM ")):
            draft.note(number, f"{quoted(line)} is left out; write it as #SBATCH", edit=True)
        elif not has_begun and line.startswith("#SBATCH"):
            reader = shlex.shlex(line.removeprefix("#SBATCH"), posix=True)
            reader.whitespace_split, reader.escapedquotes = True, "'\""
            try:
                yield from [(number, argument) for argument in reader]
            except ValueError:
                draft.note(number, f"{quoted(line)} is left out: close its quote", edit=True)
