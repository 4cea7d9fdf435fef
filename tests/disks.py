"""A disk that reports each step of every write, so that a test can fail it there or copy what it holds."""

import builtins
import io
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

_STEPS = ("mkdir", "rename", "replace", "fsync", "truncate", "unlink", "rmdir")
FREEING = ("truncate", "unlink", "rmdir")  # These work on a full disk.


@contextmanager
def watching(root, hook):
    """Call `hook(step)` before each change under `root`, and halfway through each write to a file there.

    Temporary files go there too. On leaving, this checks that no file was renamed before it was synced.
    """
    real_open, real_os_open, unsynced, careless = io.open, os.open, set(), []

    def watched(path):
        return isinstance(path, int) or Path(os.fsdecode(path)).absolute().is_relative_to(root)

    class Torn(io.FileIO):
        halfway = False

        def write(self, data):
            unsynced.add(os.fstat(self.fileno()).st_ino)
            self.halfway = not self.halfway and len(data) > 1
            if self.halfway:
                return super().write(data[: len(data) // 2])
            hook("write")
            return super().write(data)

    def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *more, **options):
        if isinstance(file, int) or not set(mode) & set("wxa+") or not watched(file):
            return real_open(file, mode, buffering, encoding, errors, newline, *more, **options)
        hook("create")
        raw = Torn(os.fspath(file), mode.replace("b", ""), *more, **options)
        unsynced.discard(os.fstat(raw.fileno()).st_ino)
        buffered = (io.BufferedRandom if "+" in mode else io.BufferedWriter)(raw)
        return buffered if "b" in mode else io.TextIOWrapper(buffered, encoding, errors, newline)

    def open_descriptor(path, flags, *more, **options):
        if flags & os.O_CREAT and watched(path):
            hook("create")
        return real_os_open(path, flags, *more, **options)

    def stepping(step, real):
        def call(path, *more, **options):
            if watched(path) and not (step == "mkdir" and os.path.exists(path)):  # noqa: PTH110
                hook(step)
                if step == "fsync":
                    return unsynced.discard(os.fstat(path).st_ino)  # Really syncing would only take time.
                if step in ("rename", "replace") and Path(path).stat().st_ino in unsynced:
                    careless.append(path)
            return real(path, *more, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(root))
        for owner in (io, builtins):
            patch.setattr(owner, "open", open_file)
        patch.setattr(os, "open", open_descriptor)
        for step in _STEPS:
            patch.setattr(os, step, stepping(step, getattr(os, step)))
        yield
    assert not careless


def snapshot(root):
    """Each file's bytes, and None for each folder: what a kill at this moment would leave."""
    return {
        path.relative_to(root).as_posix(): path.read_bytes() if path.is_file() else None
        for path in sorted(root.rglob("*"))
    }


def restore(root, tree):
    """Make `root` hold a snapshot."""
    for path in root.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name, content in tree.items():
        (root / name).mkdir() if content is None else (root / name).write_bytes(content)
