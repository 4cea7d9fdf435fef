"""A table on the local disk, for what a run has to remember about each of any number of images."""

import json
import sqlite3
import weakref
from typing import Any


class Scratch:
    """Maps text to JSON, in a few megabytes of memory. Its file goes with it, even after a kill."""

    def __init__(self) -> None:
        # The garbage collector may close it from any thread.
        self._table = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._table.close)
        self._table.execute("CREATE TABLE pairs (key BLOB PRIMARY KEY, value TEXT) WITHOUT ROWID")

    def get(self, key: str) -> Any:
        """The value of `key`, or None."""
        found = self._table.execute("SELECT value FROM pairs WHERE key = ?", (_bytes(key),)).fetchone()
        return None if found is None else json.loads(found[0])

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __setitem__(self, key: str, value: Any) -> None:
        self._table.execute("REPLACE INTO pairs VALUES (?, ?)", (_bytes(key), json.dumps(value)))


def _bytes(key: str) -> bytes:
    """A file's name needn't be UTF-8."""
    return key.encode("utf-8", "surrogatepass")
