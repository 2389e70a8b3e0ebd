"""A shared file system in memory, which can be full and can lie about a link as NFS does."""

import errno
import itertools
import os
from collections import defaultdict

from dunscaith.records.disk import Disk


class SharedDisk(Disk):
    def __init__(self, world):
        self.world = world
        self.full, self.lying = False, 0.0
        self.on_link = lambda path, data: None
        self._directories = defaultdict(dict)
        self._drafts = itertools.count()

    def put(self, path, data):
        """Write, as something that is no process of dunscaith's."""
        if not self.full:
            directory, name = self._place(path)
            directory[name] = (data, self.world.now())

    def get(self, path):
        directory, name = self._place(path)
        return directory.get(name, (None, None))

    def read(self, path):
        self.world.step()
        return self.get(path)[0]

    def tail(self, path, size):
        return (self.read(path) or b"").decode()

    def names(self, directory):
        self.world.step()
        return [name for name in self._directories[str(directory)] if not name.startswith(".")]

    def modified(self, path):
        self.world.step()
        return self.get(path)[1]

    def owner(self, path):
        return None

    def make_directory(self, path, mode=0o755):
        if self.get(path)[1] is None:
            self.make_directory(path.parent) if path.parent.name else None
            self.touch(path)

    def touch(self, path):
        self.world.step()
        if self.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        self.put(path, b"")

    def remove(self, path):
        self.world.step()
        directory, name = self._place(path)
        directory.pop(name, None)

    def remove_tree(self, path):
        self.remove(path)
        self._directories.pop(str(path), None)

    def jot(self, path, data):
        self.put(path, data)

    def draft(self, path, data, mode=0o644):
        draft = f"{path.parent}/.{next(self._drafts)}"
        self.touch(draft)
        self.put(draft, data)
        return draft

    def rename(self, source, target):
        self.world.step()
        directory, name = self._place(target)
        directory[name] = self._source(source)

    def link(self, source, target):
        self.world.step()
        directory, name = self._place(target)
        made = name not in directory
        if made:
            directory[name] = self._source(source)
            self.on_link(target, directory[name][0])
        if not made or self.world.chance(self.lying):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))

    def now(self, probe):
        return self.world.now()

    def _source(self, path):
        if self.get(path)[0] is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return self.get(path)

    def _place(self, path):
        directory, _, name = str(path).rpartition("/")
        return self._directories[directory], name
