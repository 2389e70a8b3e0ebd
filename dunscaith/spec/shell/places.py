"""Finds where a placeholder stands in shell code: in which quotes, and read by how many shells.

A placeholder is given as a mark, which is its number between two NULs. No job's text has a NUL.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import dropwhile, islice
from typing import NamedTuple

from dunscaith.node.shell import BOURNE_SHELLS, C_SHELLS

MARK = re.compile("\0([0-9]+)\0")
# Past either limit no value is quoted. A step is a character read, or a mark followed.
MOST_LEVELS, MOST_STEPS = 16, 500_000

_SHELL = re.compile("|".join([*BOURNE_SHELLS, "ash", "rbash", "mksh"]))
# These run shell code by rules that are not followed here.
_OTHER_SHELL = re.compile("|".join([*C_SHELLS, "fish"]))
_REMOTE_SHELL = re.compile("ssh|pdsh|clush")
_SCRIPT = re.compile(r".*\.(sh|bash|sbatch|slurm)")
_FUNCTION = re.compile(r"\bfunction\s+([\w-]+)|(?<![\w-])([\w-]++)\s*+\(\)")
_RUNS_ITS_ARGUMENTS = ("let", "alias", "watch", "parallel", "tmux")
_TAKES_CODE = ("su", "runuser", "sg", "flock", "script", "nix-shell")
_CODE_FLAGS = ("-c", "--command", "--run")
_LEADING = re.compile(r"if|then|elif|else|while|until|do|time|command|builtin|exec|[!{]")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\+?=")
_ELEMENT = re.compile(r"\w+\[[^\s\]]*\]\+?=")
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|&>>?|[<>][&>|]?)")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*|[0-9@*])")
_DEFAULT = re.compile(r"\$\{\w+:?[-=+?]")
_COMPARISON = re.compile(r"-(eq|ne|lt|le|gt|ge|v)")
_ORDINARY = re.compile(r"""[^\0\s\\'"`$;&|()<>{}\[\]]+|.""", re.DOTALL)
# Stands in a word for what the shell works out when it runs.
_UNKNOWN = "\ufffc"
# These travel through variables as marks do: a function's arguments, and the name of a shell.
_ARGUMENTS, _A_SHELL = -1, -2


class Place(Enum):
    """The kind of quoting that surrounds a mark."""

    BARE = auto()
    # Bare and by itself, as an argument or in place of the program.
    ARGUMENT = auto()
    PROGRAM = auto()
    SINGLE_QUOTES = auto()
    DOUBLE_QUOTES = auto()
    DOLLAR_QUOTES = auto()
    BACKQUOTES = auto()
    COMMENT = auto()
    # A here-document whose delimiter has no quotes, so that the shell expands its body.
    HERE_DOCUMENT = auto()
    # The default in "${NAME:-default}".
    QUOTED_DEFAULT = auto()
    # No quoting is known to hold here.
    UNQUOTABLE = auto()


class HereDocument(NamedTuple):
    body: str
    delimiter: str
    strips_tabs: bool


@dataclass
class Findings:
    # For each mark, from the first shell that reads it to the last.
    places: dict[int, list[Place]] = field(default_factory=dict)
    documents: list[HereDocument] = field(default_factory=list)


def search_script(script: str) -> Findings:
    """Find the places of the marks in shell code."""
    return search_command(["sh", "-c", f"\n{script}"])


def search_command(arguments: Sequence[str]) -> Findings:
    """Find the places of the marks in the arguments that a command gives a shell as its code."""
    search = _Search()
    try:
        search.follow(_Command([_Word(each) for each in arguments]))
    except _TooComplexError:
        return Findings({mark: [Place.UNQUOTABLE] for mark in _marks(" ".join(arguments))})
    return search.found


def _marks(text: str) -> set[int]:
    return set(map(int, MARK.findall(text)))


class _TooComplexError(Exception):
    pass


@dataclass
class _Word:
    """A word without its quotes."""

    text: str = ""
    # The marks whose values reach it through a variable or a substitution.
    indirect: set[int] = field(default_factory=set)

    @property
    def marks(self) -> set[int]:
        return _marks(self.text) | self.indirect

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]


@dataclass
class _Command:
    words: list[_Word] = field(default_factory=list)
    input: list[_Word] = field(default_factory=list)
    piped_from: "_Command | None" = None
    writes_script: bool = False

    def from_program(self) -> list[_Word]:
        """Return the words without the keywords and assignments that come before the program."""
        return list(dropwhile(_precedes_program, self.words))


def _precedes_program(word: _Word) -> bool:
    """Tell whether a word is a keyword or an assignment, which may come before the program."""
    return bool(_LEADING.fullmatch(word.text) or _ASSIGNMENT.match(word.text))


class _Search:
    """Follows a command into each shell that it starts."""

    def __init__(self) -> None:
        self.found = Findings()
        self.variables: dict[str, set[int]] = defaultdict(set)
        self.functions: set[str] = set()
        self.depth = self._steps = 0

    def spend(self, steps: int) -> None:
        """Count work towards the limit, and raise _TooComplexError past it."""
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise _TooComplexError

    def note(self, marks: set[int], place: Place) -> None:
        """Record that a shell reads these marks in this place."""
        self.spend(len(marks))
        for mark in marks:
            places = self.found.places.setdefault(mark, [])
            if place is not Place.UNQUOTABLE or place not in places:
                places.append(place)

    def follow(self, command: _Command) -> None:
        """Read as code each word of a command that a shell will run."""
        words = command.from_program()
        program, texts = words[0].name if words else "", [each.text for each in words]
        compares = program == "[[" and any(map(_COMPARISON.fullmatch, texts))
        if program == "eval":
            self._read_code(words[1:])
        elif program == "trap":
            self._read_code([each for each in words[1:] if each.text != "--"][:1])
        elif command.writes_script or program in ("source", "."):
            self._give_up(words if command.writes_script else [])
            self._read_input(command)
        elif compares or program in _RUNS_ITS_ARGUMENTS or self._is_unseen_shell(words):
            self._give_up(words)
        elif texts[1:2] == ["-c"] and (MARK.search(program) or program == _UNKNOWN):
            self._give_up(words[2:3])
        else:
            self._find_shells(words, command)

    def _is_unseen_shell(self, words: list[_Word]) -> bool:
        """Recognise a variable that names a shell, and a function that may run its arguments."""
        if words and words[0].text in self.functions:
            return _ARGUMENTS in self.found.places
        return bool(words) and _A_SHELL in words[0].indirect

    def _find_shells(self, words: list[_Word], command: _Command) -> None:
        """Follow each shell that a command names, even behind another program such as env."""
        at, takes_code = 0, False
        while at < len(words):
            word, at = words[at], at + 1
            if _SHELL.fullmatch(word.name):
                flags, at = _shell_flags(words, at)
                if "c" in flags:
                    passed = set[int]().union(*(each.marks for each in words[at + 1 :]))
                    self.spend(len(words) + len(passed))
                    self.variables["@"] = passed
                    self._read_code(words[at : at + 1])
                    at += 1
                elif "s" in flags or at == len(words) or words[at].text == "/dev/stdin":
                    self._read_input(command)
            elif _is_other_shell(words, at) or _splits_string(words, at):
                return self._give_up([*words[at:], *command.input])
            elif word.text == "--wrap" or (takes_code and word.text in _CODE_FLAGS):
                self._read_code(words[at : at + 1])
                at += 1
            elif word.text.startswith("--wrap="):
                self._read_code([word])
            takes_code |= word.name in _TAKES_CODE
        return None

    def _read_input(self, command: _Command) -> None:
        """Read as code what a command gets on its standard input."""
        given, command.input = command.input, []
        for word in given:
            self._read_code([word])
        source, command.piped_from = command.piped_from, None
        while source:
            self._give_up([*source.words, *source.input])
            source = source.piped_from

    def _read_code(self, words: list[_Word]) -> None:
        for word in words:
            self.note(word.indirect, Place.UNQUOTABLE)
        _Reader(self, " ".join(each.text for each in words)).commands()

    def _give_up(self, words: list[_Word]) -> None:
        """Record that the marks in these words cannot be quoted."""
        for word in words:
            self.note(word.marks, Place.UNQUOTABLE)


def _shell_flags(words: list[_Word], at: int) -> tuple[str, int]:
    """Return the letters of a shell's options, and the position of the word after them."""
    flags = ""
    while at < len(words) and (option := words[at].text).startswith(("-", "+")):
        if option.startswith("--"):
            at += 2 if option in ("--rcfile", "--init-file") else 1
        else:
            flags, at = flags + option, at + 1 + option.lower().count("o")
    return flags, at


def _is_other_shell(words: list[_Word], at: int) -> bool:
    """Tell whether `words[at - 1]` runs a shell whose quoting is not followed, such as fish.

    An argument such as data/fish is no shell.
    """
    if not _OTHER_SHELL.fullmatch(name := words[at - 1].name):
        return bool(_REMOTE_SHELL.fullmatch(name))
    flags, end = _shell_flags(words, at)
    return at == 1 or "c" in flags or (end == len(words) and not any(w.marks for w in words[at:]))


def _splits_string(words: list[_Word], at: int) -> bool:
    """Tell whether `words[at - 1]` starts `env -S`, which splits its argument as a shell would."""
    following = words[at].text if at < len(words) else ""
    return words[at - 1].name == "env" and following.startswith(("-S", "--split-string"))


class _Reader:
    """Reads one piece of shell code, and notes the place of each mark in it."""

    def __init__(self, search: _Search, text: str) -> None:
        self.search, self.text, self.at = search, text, 0
        search.spend(len(text))
        search.functions.update(map("".join, _FUNCTION.findall(text)))

    def commands(self, is_substitution: bool = False) -> None:
        """Read commands up to the end of the text or of a substitution, and follow each of them."""
        self._descend()
        for command in list(self._split(is_substitution)):
            self.search.follow(command)
        self.search.depth -= 1

    def _descend(self) -> None:
        self.search.depth += 1
        if self.search.depth > MOST_LEVELS:
            raise _TooComplexError

    def _take(self, *starts: str) -> str:
        """Consume and return the first of these strings that comes next, or return ""."""
        found = next((each for each in starts if self.text.startswith(each, self.at)), "")
        self.at += len(found)
        return found

    def _split(self, is_substitution: bool) -> Iterator[_Command]:
        """Yield the simple commands, up to the end or to the ) that closes a substitution."""
        command, has_program = _Command(), False
        opened, documents = list[str](), list[tuple[_Command, str, _Word, bool]]()
        while self.at < len(self.text):
            start = self.at
            if self._take(" ", "\t", "\\\n"):
                continue
            if self._take("#"):
                self.search.note(_marks(self._until("[^\n]*")), Place.COMMENT)
                self.at -= 1
            elif self._take("(("):
                self._arithmetic(start, "(", ")", 2)
            elif self._take("<(", ">("):
                self.commands(is_substitution=True)
                command.input.append(_Word("", _marks(self.text[start : self.at])))
            elif found := _REDIRECTION.match(self.text, start):
                self.at = found.end()
                while self._take(" ", "\t"):
                    start = self.at
                word = self._word()
                if found[1] == "<<<":
                    command.input.append(word)
                elif found[1].startswith(">") and _SCRIPT.fullmatch(word.text):
                    command.writes_script = True
                elif found[1].startswith("<<"):
                    is_quoted = bool(set(self.text[start : self.at]) & set("'\"\\"))
                    documents.append((command, found[1], word, is_quoted))
            elif command.words[-1:] and _is_in_test(command) and self._take("&&", "||", "(", ")"):
                continue
            elif operator := self._take("&&", "||", "|&", *";&|()\n"):
                if operator == "\n":
                    for owner, opener, word, is_quoted in documents:
                        owner.input.append(self._here_document(opener, word, is_quoted))
                    documents = []
                    if command.piped_from and not command.words:
                        continue
                yield command
                command = _Command(piped_from=command if operator in ("|", "|&") else None)
                has_program = False
                if operator == "(":
                    opened.append(operator)
                elif operator == ")" and opened[-1:] == ["("]:
                    opened.pop()
                elif operator == ")" and is_substitution and not opened:
                    return
            else:
                word = self._word()
                if alone := MARK.fullmatch(self.text, start, self.at):
                    is_program = not has_program and "case" not in opened
                    place = Place.PROGRAM if is_program else Place.ARGUMENT
                    self.search.found.places[int(alone[1])][-1] = place
                if assignment := _ASSIGNMENT.match(word.text):
                    self._assign(assignment[1], word, word.text[assignment.end() :])
                    if word.text == assignment[0] and self._take("("):
                        opened.append("(")
                        has_program = True
                if _is_loop(loop := [*islice(dropwhile(_precedes_program, command.words[:8]), 3)]):
                    self._assign(loop[1].text, word, word.text)
                if not has_program and word.text == "case":
                    opened.append("case")
                elif not has_program and word.text == "esac" and opened[-1:] == ["case"]:
                    opened.pop()
                has_program |= not _precedes_program(word)
                command.words.append(word)
        yield command

    def _assign(self, name: str, word: _Word, value: str) -> None:
        names = (each.rpartition("/")[2] for each in value.split())
        is_shell = any(each == "eval" or _SHELL.fullmatch(each) for each in names)
        self.search.variables[name] |= word.marks | ({_A_SHELL} if is_shell else set())

    def _word(self) -> _Word:
        word = _Word()
        if found := _ELEMENT.match(self.text, self.at):
            self.search.note(_marks(found[0]), Place.UNQUOTABLE)
        self._read(word, Place.BARE, " \t\n;&|()<>")
        return word

    def _read(self, word: _Word, place: Place, ends: str) -> None:
        """Add to a word, up to one of the characters that end it."""
        text, pieces = self.text, [word.text]
        escapable = {Place.DOUBLE_QUOTES: '$`"\\\n', Place.HERE_DOCUMENT: "$`\\\n"}.get(place)
        while self.at < len(text) and text[self.at] not in ends:
            start, inner = self.at, _Word("", word.indirect)
            if found := MARK.match(text, start):
                self.search.note({int(found[1])}, place)
                self.at, inner.text = found.end(), found[0]
            elif text.startswith(("\\\0", "$\0"), start):
                self.at, end = start + 1, text.index("\0", start + 2) + 1
                self.search.note(_marks(text[start:end]), Place.UNQUOTABLE)
            elif self._take("\\"):
                self.at, escaped = self.at + 1, text[start + 1 : start + 2]
                is_kept = escapable is not None and escaped not in escapable
                inner.text = ("\\" if is_kept else "") + escaped.replace("\n", "")
            elif place is Place.BARE and (quote := self._take("'", "$'")):
                inner.text = self._quotation(quote)
            elif place is Place.BARE and self._take('"', '$"'):
                self._read(inner, Place.DOUBLE_QUOTES, '"')
                self.at += 1
            elif self._expansion(place):
                written = text[start : self.at]
                inner.text = "sh" if written.strip("${}") in ("SHELL", "BASH") else _UNKNOWN
                word.indirect |= _marks(written)
                for name in _VARIABLE.findall(written):
                    word.indirect |= self.search.variables[name if name.isidentifier() else "@"]
                    word.indirect |= set() if name.isidentifier() else {_ARGUMENTS}
                    self.search.spend(len(word.indirect))
            elif found := _ORDINARY.match(text, start):
                self.at, inner.text = found.end(), found[0]
            pieces.append(inner.text)
        word.text = "".join(pieces)

    def _until(self, pattern: str) -> str:
        """Consume and return what the pattern matches here, and skip the quote that follows."""
        found = re.compile(pattern, re.DOTALL).match(self.text, self.at)
        inside = found[0] if found else ""
        self.at += len(inside) + 1
        return inside

    def _quotation(self, quote: str) -> str:
        if quote == "'":
            self.search.note(_marks(inside := self._until("[^']*")), Place.SINGLE_QUOTES)
            return inside
        self.search.note(_marks(inside := self._until(r"(?:[^'\\]|\\.)*+")), Place.DOLLAR_QUOTES)
        return self._unescaped(inside.replace("\\n", "\n"), "'\"\\")

    def _unescaped(self, text: str, escapable: str) -> str:
        self.search.note(set(map(int, re.findall("\\\\\0([0-9]+)\0", text))), Place.UNQUOTABLE)
        return re.sub(rf"\\([{re.escape(escapable)}])", r"\1", text)

    def _expansion(self, place: Place) -> bool:
        """Consume a variable or a substitution, and tell whether there was one."""
        start = self.at
        if self._take("$(("):
            self._arithmetic(start, "(", ")", 2)
        elif self._take("$["):
            self._arithmetic(start, "[", "]", 1)
        elif self._take("$("):
            self.commands(is_substitution=True)
        elif self._take("`"):
            self.search.note(_marks(inside := self._until(r"(?:[^`\\]|\\.)*+")), Place.BACKQUOTES)
            escapable = '$`\\"' if place is Place.DOUBLE_QUOTES else "$`\\"
            _Reader(self.search, self._unescaped(inside, escapable)).commands()
        elif self._take("${"):
            self._descend()
            # Inside double quotes, a single quote opens nothing here.
            self._read(_Word(), Place.BARE if place is Place.BARE else Place.HERE_DOCUMENT, "}")
            self.at, self.search.depth = self.at + 1, self.search.depth - 1
            marks = _marks(self.text[start : self.at])
            if not _DEFAULT.match(self.text, start):
                self.search.note(marks, Place.UNQUOTABLE)
            elif place is not Place.BARE:
                self.search.note(marks, Place.QUOTED_DEFAULT)
        elif found := re.compile(r"\$(?:\w+|[@*#?$!])").match(self.text, start):
            self.at = found.end()
        return self.at > start

    def _arithmetic(self, start: int, opener: str, closer: str, depth: int) -> None:
        """Consume an arithmetic expression, in which no mark can be quoted."""
        while depth and self.at < len(self.text):
            depth += (self.text[self.at] == opener) - (self.text[self.at] == closer)
            self.at += 1
        self.search.note(_marks(self.text[start : self.at]), Place.UNQUOTABLE)

    def _here_document(self, operator: str, delimiter: _Word, is_quoted: bool) -> _Word:
        strips_tabs = operator == "<<-"
        tabs = "\t*" if strips_tabs else ""
        pattern = re.compile(f"(?m)^{tabs}{re.escape(delimiter.text)}$")
        found = pattern.search(self.text, self.at)
        body = self.text[self.at : found.start() if found else None]
        self.at = found.end() if found else len(self.text)
        if unsure := delimiter.marks:
            self.search.note(unsure | _marks(found[0] if found else ""), Place.UNQUOTABLE)
        self.search.found.documents.append(HereDocument(body, delimiter.text, strips_tabs))
        if is_quoted:
            return _Word(body)
        _Reader(self.search, body)._read(word := _Word(), Place.HERE_DOCUMENT, "")
        return word


def _is_loop(words: list[_Word]) -> bool:
    return [each.text for each in words[::2]] == ["for", "in"]


def _is_in_test(command: _Command) -> bool:
    """Tell whether a [[ is still open, inside which && and brackets end no command."""
    return command.words[-1].text != "]]" and any(each.text == "[[" for each in command.words[:3])
