"""One writer a folder. The system drops the lock when its process dies, so it never goes stale."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.store.atomic import cannot_write, make_folders
from acclimate.store.records import INDEX

LOCK = ".acclimate.lock"

_PATIENCE_SECONDS = 0.2


class WriterLock:
    """Re-entrant for its owner, from any thread. Every other `WriterLock` on the folder is refused."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._guard = threading.RLock()
        self._depth = 0
        self._held = ExitStack()

    @contextmanager
    def hold(self, check: Callable[[], None]) -> Iterator[None]:
        """`check` may refuse the folder, before anything is put in it."""
        with self._guard:
            if self._depth == 0:
                check()
                self._held.enter_context(_locked(self._folder))
            self._depth += 1
        try:
            yield
        finally:
            with self._guard:
                self._depth -= 1
                if self._depth == 0:
                    self._held.close()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK, thread_local=False)
    try:
        made = make_folders(folder)
        lock.acquire(timeout=_PATIENCE_SECONDS)
    except Timeout as error:
        raise AcclimateError(
            f"{folder} is in use by another writer, which holds its lock. "
            "Wait for that run to end, or give this one a folder of its own."
        ) from error
    except OSError as error:
        raise cannot_write(folder, error) from error
    try:
        yield
    finally:
        # A run that saved nothing leaves nothing.
        unused = not (folder / INDEX).exists()
        if unused:
            with suppress(OSError):
                (folder / LOCK).unlink()
        lock.release()
        if unused:
            with suppress(OSError):
                for path in made:
                    path.rmdir()
