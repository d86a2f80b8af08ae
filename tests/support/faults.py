"""A file system that fails where a test says, at the calls that a destination folder makes."""

import contextlib
import errno
import io
import os

from streamrec.commit import _destination_folder


class Crash(Exception):
    """Stands for the death of the machine: no later call has any effect."""


class Faults:
    """`hook(step, path)` is called before each step and, with "/done" added, after it. It may raise."""

    def __init__(self, monkeypatch):
        self.hook = lambda step, path: None
        self.unsynced = set()
        self._paths = {}
        faults = self

        class File(io.FileIO):
            def write(self, data):
                with faults._step("write", self.name):
                    return super().write(data)

            def close(self):
                if not self.closed:
                    super().close()
                    faults.hook("close/done", self.name)

        class Os:
            def __getattr__(self, name):
                return getattr(os, name)

            def fsync(self, descriptor):
                path = faults._paths.get(os.fstat(descriptor).st_ino)
                with faults._step("fsync" if path else "fsync folder", path or ""):
                    faults.unsynced.discard(path)

            def rename(self, old, new):
                with faults._step("rename", new):
                    os.rename(old, new)
                    if old in faults.unsynced:
                        faults.unsynced.add(new)

            def unlink(self, path):
                with faults._step("unlink", path):
                    faults._paths.pop(os.stat(path).st_ino, None)
                    os.unlink(path)

            def listdir(self, path):
                faults.hook("list", path)
                return os.listdir(path)

        def open_file(path, mode, **options):
            if mode == "rb":
                return open(path, mode, **options)
            assert mode == "xb", "files are only ever created, never appended to or overwritten"
            faults.hook("create", path)
            file = File(path, mode)
            faults._paths[os.fstat(file.fileno()).st_ino] = path
            faults.unsynced.add(path)
            return file

        monkeypatch.setattr(_destination_folder, "os", Os())
        monkeypatch.setattr(_destination_folder, "open", open_file, raising=False)

    @contextlib.contextmanager
    def _step(self, name, path):
        self.hook(name, path)
        yield
        self.hook(f"{name}/done", path)

    def fail_step(self, number, *, crash, rename=True):
        """Fail call `number`: once with EIO, or for good. Returns a list that gets the step's name."""
        hit, count = [], iter(range(1 << 30))

        def hook(step, path):
            if not rename and step == "rename":
                raise OSError(errno.ENOSYS, "Function not implemented")
            if next(count) == number:
                hit.append(step)
                if not crash:
                    raise OSError(errno.EIO, "injected")
            if hit and crash:
                raise Crash

        self.hook = hook
        return hit

    def power_off(self):
        """Tear every file that was not synced."""
        for path in filter(os.path.exists, self.unsynced):
            os.truncate(path, os.path.getsize(path) // 2)
        self.unsynced.clear()
