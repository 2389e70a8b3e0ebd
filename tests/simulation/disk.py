"""A shared file system in memory. It can be full, read-only or away, and can lie as NFS does."""

import errno
import itertools
import os
from datetime import timedelta

from dunscaith.records.disk import Disk
from tests.simulation.world import Spells


class SharedDisk(Disk):
    def __init__(self, world):
        self.world, self.lying = world, 0.0
        self.full, self.read_only, self.absent, self.sick = (Spells(world) for _ in range(4))
        self.on_link = lambda path, data: None
        self._directories = {"": {}, "/etc/dunscaith": {}}
        self._drafts = itertools.count()

    # As the world sees it, whoever is running

    def put(self, path, data, always=False):
        if self.sick and not always:
            return False
        directory, _, name = str(path).rpartition("/")
        self._directories.setdefault(directory, {})[name] = (data, self.world.now())
        return True

    def get(self, path):
        directory, _, name = str(path).rpartition("/")
        return self._directories.get(directory, {}).get(name, (None, None))

    def get_if_there(self, path):
        return None if self.absent else self.get(path)[0]

    def forget(self, path):
        directory, _, name = str(path).rpartition("/")
        if self._directories.get(directory, {}).pop(name, None) and directory.endswith("/active"):
            # As on a real file system, where no two changes have the same date.
            before = self.get(directory)[1]
            later = max(self.world.now(), before + timedelta(microseconds=1))
            self._directories[directory.rpartition("/")[0]]["active"] = (b"", later)

    # As a process does

    def read(self, path):
        self.world.step()
        return self.get_if_there(path)

    def last_bytes(self, path, size):
        if (data := self.read(path)) is None:
            raise _error(errno.ENOENT, path)
        return data

    def entries(self, directory):
        self.world.step()
        names = None if self.absent else self._directories.get(str(directory))
        return None if names is None else [name for name in names if name[0] != "."]

    def modified(self, path):
        self.world.step()
        return None if self.absent else self.get(path)[1]

    linked = modified

    def owner(self, path):
        return None

    def make_directory(self, path, mode=0o755):
        if self.absent or str(path) not in self._directories:
            if path.parent.name:
                self.make_directory(path.parent)
            self.touch(path)
            self._directories.setdefault(str(path), {})

    def touch(self, path):
        self._change(path, grows=True)
        self.put(path, b"")

    def remove(self, path):
        self.world.step()
        if self.read_only and not self.absent:
            raise _error(errno.EROFS, path)
        if not self.absent:
            self.forget(path)

    def remove_tree(self, path):
        self.world.step()
        if not (self.absent or self.read_only):
            self.forget(path)
            for each in [d for d in self._directories if f"{d}/".startswith(f"{path}/")]:
                del self._directories[each]

    def write_cache(self, path, data):
        if not self.put(path, data):
            raise _error(errno.EIO, path)

    def append(self, path, data):
        self.write_cache(path, (self.get(path)[0] or b"") + data)

    def draft(self, path, data, mode=0o644):
        draft = f"{str(path).rpartition('/')[0]}/.{next(self._drafts)}"
        self._change(draft, grows=True)
        self.put(draft, data)
        return draft

    def rename(self, source, target):
        self._change(target)
        self.put(target, self._source(source), always=True)
        self.forget(source)

    def link(self, source, target):
        self._change(target)
        made = self.get(target)[0] is None
        if made:
            self.put(target, data := self._source(source), always=True)
            self.on_link(target, data)
        if not made or self.world.chance(self.lying):
            raise _error(errno.EEXIST, target)

    def now(self, probe):
        return self.world.now()

    def _change(self, path, grows=False):
        self.world.step()
        if self.absent or str(path).rpartition("/")[0] not in self._directories:
            raise _error(errno.ENOENT, path)
        if self.read_only or (grows and self.full):
            raise _error(errno.EROFS if self.read_only else errno.ENOSPC, path)

    def _source(self, path):
        if (data := self.get(path)[0]) is None:
            raise _error(errno.ENOENT, path)
        return data


def _error(number, path):
    return OSError(number, os.strerror(number), str(path))
