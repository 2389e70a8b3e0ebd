"""The command line: parsing and printing only."""

from dunscaith.imports import demote_python_path

demote_python_path()
