"""Finds the settings files. It is apart from their reader, which most commands then never load."""

import os
import pwd
from collections.abc import Mapping

SITE_FILE = "/etc/dunscaith/config.yaml"


def settings_files(environ: Mapping[str, str] = os.environ) -> list[str]:
    """List the site's file and then the user's, if they exist."""
    directory = environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(directory):
        directory = os.path.join(home(environ), ".config")
    own = os.path.join(directory, "dunscaith", "config.yaml")
    return [path for path in (SITE_FILE, own) if os.path.lexists(path)]


def home(environ: Mapping[str, str]) -> str:
    given = environ.get("HOME", "")
    return given if os.path.isabs(given) else account(environ)[1]


def account(environ: Mapping[str, str]) -> tuple[str, str]:
    """Return the user's name and home, from the password database so that cron finds the same."""
    try:
        entry = pwd.getpwuid(os.getuid())
    except KeyError:
        return environ.get("USER") or str(os.getuid()), "/"
    return entry.pw_name, entry.pw_dir
