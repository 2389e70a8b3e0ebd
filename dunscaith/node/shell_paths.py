"""Works out which files a job's shell lines touch, without running the lines."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

# Commands whose effect follows from their arguments alone. Others may read the job's variables.
FILE_COMMANDS = {
    *("cat", "cd", "chmod", "cp", "echo", "ln", "mkdir", "mv", "printf", "rm", "rmdir"),
    *("sleep", "tar", "test", "touch", "true", "unzip"),
}
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
# Commands that leave every file that they name in its place.
_NON_REMOVING = FILE_COMMANDS - {"cd", "mv", "rm", "rmdir"} | {"rsync"}
# The bytes that are read of a script, and how many scripts are read for one job's lines.
LONGEST_SCRIPT, MOST_SCRIPTS = 1 << 17, 20
_SCRIPT = re.compile(r".*\.(sh|bash|py)")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


def expand(lines: list[str], environment: dict[str, str]) -> str:
    """Join shell lines into one text, and replace `~/` and each variable that `environment` has."""
    text = re.sub(r"(?<![^\s=])~(?=/)", "${HOME}", "\n".join(lines))
    return _VARIABLE.sub(lambda match: environment.get(match[1] or match[2], match[0]), text)


def used_paths(text: str, environment: dict[str, str]) -> list[str]:
    """List the paths in shell lines, and those with a slash in the scripts that the lines run."""
    return _with_scripts(text, environment, str)[1]


def removals(text: str, environment: dict[str, str]) -> tuple[str, list[str]]:
    """Return the commands that may remove files, and the paths that those commands name.

    The commands come from the shell lines in `text`, and from the scripts that the lines name.
    """
    commands, paths = _with_scripts(text, environment, _without_copies)
    return commands, [path for path in paths if not _read_script(path)]


def stands_alone(line: str) -> bool:
    """Return whether a line is complete, and sets nothing in the shell that later lines need."""
    programs = [(each.split() or [""])[0] for each in re.split(r"\n|;|&&|\|\|?", line.strip())]
    is_whole = not re.search(r"""["'\\]|<<""", _QUOTED.sub("", line))
    return is_whole and _NON_REMOVING.union(["mv", "rm", "rmdir"]).issuperset(programs)


def _without_copies(text: str) -> str:
    """Drop the commands that remove nothing, and the destination of each `mv`."""
    kept = []
    for command in re.split(r"\n|;|&&|\|\|", text.replace("\\\n", "")):
        program, *words = command.split() or [""]
        if re.search(r"[|`]|\$\(|--(remove|delete)| -t ", command):
            kept.append(command)
        elif program not in _NON_REMOVING:
            kept.append(" ".join(words[:-1]) if program == "mv" else command)
    return "\n".join(kept)


def _with_scripts(
    text: str, environment: dict[str, str], keep: Callable[[str], str]
) -> tuple[str, list[str]]:
    """Return shell lines joined with the scripts that they name, and the paths in all of those.

    `keep` filters the text of the lines, and of each script, before paths are looked for.
    """
    texts = [keep(text)]
    paths = named_paths(texts[0])
    for path in paths:
        if len(texts) <= MOST_SCRIPTS and (script := _read_script(path)):
            texts.append(keep(expand([script], environment)))
            words = (word for word in _words(texts[-1]) if "/" in word[1:])
            paths += sorted({*_paths(words)} - {*paths})
    return "\n".join(texts).strip(), paths


def named_paths(text: str) -> list[str]:
    return _paths(_words(text))


def _read_script(path: str) -> str:
    """Return a script's text without its comments, or "" for a file that is no script."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                start = file.read(2)
                if start == "#!" or _SCRIPT.fullmatch(path):
                    return re.sub(r"(?m)(^|\s)#.*", "", start + file.read(LONGEST_SCRIPT))
    return ""


def _words(text: str) -> list[str]:
    words = re.split(r"[\s;&|<>()=`]+", re.sub("[\"']", "", text))
    return words + [one or other for one, other in _QUOTED.findall(text)]


def _paths(words: Iterable[str]) -> list[str]:
    """Resolve each word as a path. A word with a variable or a glob stands for its directory."""
    paths = set()
    for word in set(words):
        certain, *rest = re.split(r"[$*?\[{]", word, maxsplit=1)
        if path := os.path.dirname(certain) if rest else certain:
            with suppress(OSError, ValueError):  # the working directory may have gone
                paths.add(os.path.realpath(path))
    return sorted(paths)


def changeable(paths: list[str]) -> list[str]:
    """Keep the files and directories that exist, and that this user could change."""
    existing = (path for path in paths if os.path.isdir(path) or os.path.isfile(path))
    return [path for path in existing if os.access(path, os.W_OK) or _is_mine(path)]


def fingerprint(text: str) -> str | None:
    """Return a key that is equal for two jobs' shell lines if they do the same to the same files.

    Return None for lines that may do something else for each job, or that name no existing file.
    """
    plain = re.sub(r"\$\(hostname\)|\d?>&\d", "", text)
    commands = (each.split() for each in re.split(r"[\n;&|]+", plain))
    if re.search("[$`]", plain) or any(each[0] not in FILE_COMMANDS for each in commands if each):
        return None
    # By inode, since a site may give each job a /tmp of its own.
    files = []
    for path in named_paths(text):
        with suppress(OSError):
            status = os.stat(path)
            files.append((status.st_dev, status.st_ino))
    return f"{text}\n{sorted(files)}" if files else None


def is_within(paths: list[str], directories: list[str]) -> bool:
    """Return whether one of the paths is one of the directories, or lies under it."""
    return any(f"{path}/".startswith(f"{each}/") for path in paths for each in directories)


def _is_mine(path: str) -> bool:
    try:
        return os.stat(path).st_uid == os.getuid()
    except OSError:
        return False
