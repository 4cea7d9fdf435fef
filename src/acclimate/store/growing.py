"""A file that is written over a long run, and can be read meanwhile. It gets its name only at the end."""

import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO

from acclimate.store import changes
from acclimate.store.atomic import make_folders, sync_folder, writing


class GrowingFile:
    """`path` grows as `<name>.partial`, or as `<name>.partial-2` and so on, so that no two runs share one.

    Nothing is touched before the first `append`. `place` is where the content is, if there is any.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.place: Path | None = None
        self._file: IO[bytes] | None = None
        self._size = 0

    def append(self, data: bytes) -> None:
        """Add all of `data`. If that fails, `abandon` takes back the part that was written."""
        with writing(self.path):
            self._file = self._file or self._open()
            self._file.write(data)
            self._file.flush()
        self._size += len(data)
        changes.note()

    def finish(self, *, rename: bool = True) -> None:
        """Put the content on the disk, and then in the place of `path`."""
        if self._file is None or self.place is None:
            return
        with writing(self.path):
            os.fsync(self._file.fileno())
            self._file.close()
            if rename:
                self.place.replace(self._target)
                self.place = self.path
            sync_folder(self._target.parent)

    def abandon(self) -> None:
        """Leave what was appended whole in the partial file, or no file if that is nothing."""
        if self._file is None or self.place is None:
            return
        with suppress(OSError):  # Closing tries the failed write again.
            self._file.close()
        with suppress(OSError):
            if self._size:
                os.truncate(self.place, self._size)
            else:
                self.place.unlink()
                self.place = None

    def _open(self) -> IO[bytes]:
        self._target = Path(os.path.realpath(self.path)) if self.path.is_symlink() else self.path
        make_folders(self._target.parent)
        numbers = count(1)
        while True:
            ending = "partial" if (number := next(numbers)) == 1 else f"partial-{number}"
            place = self._target.with_name(f"{self._target.name}.{ending}")
            with suppress(FileExistsError):
                file, self.place = place.open("xb"), place
                with suppress(OSError):  # There may be no old file, or no rights on this file system.
                    shutil.copymode(self._target, place)
                return file
