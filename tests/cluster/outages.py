"""Outages of the record root and of the network. They need the native cluster.

Each lasts for a `with` block, so that a test which fails leaves the cluster sound for the next.
"""

from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.cluster.handle import NODES, wait_for

# The rack's tmpfs, which every host sees. The daemons' logs are on a mount of their own below it.
TMPFS = Path("/var/log")
MAKE = """
install -d -o hpc -g hpc "$0" "$1/.local"
ln -s "$0" "$1/.local/state"
"""
# The second links keep a deleted file's blocks in use, as a snapshot does.
FILL = """
mount -o remount,size=16m "$1" || exit
cp -al "$0" "$0.kept"
cat /dev/zero >"$0.filler"
[ "$(stat --file-system --format=%a "$0")" = 0 ]
"""
FREE = """
rm -rf "$0.filler" "$0.kept"
mount -o remount,size=50% "$1"
"""


class Share:
    """Puts the record root, which must not exist yet, on a file system that can be made to fail.

    The rest of the home stays well, and the test can read the record throughout.
    """

    def __init__(self, me):
        self.cluster, self.directory = me.cluster, TMPFS / me.home.name
        self.cluster.admin("sh", "-ec", MAKE, self.directory, me.home)
        rack = (self.cluster.shared.parent / "rack.pid").read_text().strip()
        me.root = Path(f"/proc/{rack}/root{self.directory}") / me.root.name

    def read_only(self):
        """A file that is already open can still be written."""
        return self._covered("--bind", "-o", "ro", self.directory)

    def absent(self):
        """Leaves an empty directory of root's, like a mount point with nothing on it."""
        return self._covered("-t", "tmpfs", "-o", "mode=755", "tmpfs")

    @contextmanager
    def full(self):
        """An empty file can still be made, and deleting a file frees nothing."""
        try:
            self.cluster.admin("sh", "-c", FILL, self.directory, TMPFS)
            yield
        finally:
            self.cluster.admin("sh", "-ec", FREE, self.directory, TMPFS)

    @contextmanager
    def _covered(self, *source):
        with ExitStack() as undo:
            for host in ("login", *NODES):
                self.cluster.admin("mount", *source, self.directory, host=host)
                undo.callback(self.cluster.admin, "umount", "--lazy", self.directory, host=host)
            yield


@contextmanager
def udp_dropped(cluster, *nodes):
    """These nodes' datagrams reach no other host. Slurm, which uses TCP, notices nothing."""
    rule = ("ipproto", "udp", "blackhole")
    with ExitStack() as undo:
        for node in nodes:
            cluster.admin("ip", "rule", "add", *rule, host=node)
            undo.callback(cluster.admin, "ip", "rule", "delete", *rule, host=node)
        yield


def give_time_for(condition, timeout=30):
    """Wait for a step on the way. If it never comes, the test goes on to show what that costs."""
    with suppress(TimeoutError):
        wait_for(condition, timeout=timeout)
