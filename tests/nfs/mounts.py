"""Where containers/nfs/init exports a directory, and where each host has it mounted."""

from pathlib import Path

EXPORT = Path("/var/cache/dunscaith/clusters")
MOUNTS = Path("/mnt/dunscaith-nfs")
