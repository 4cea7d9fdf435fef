"""A folder of numbered versions. The layout is described in docs/formats.md."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from acclimate.errors import AcclimateError
from acclimate.store import history, records
from acclimate.store import tensors as tensor_files
from acclimate.store.atomic import TEMPORARY, cannot_write
from acclimate.store.lock import LOCK, WriterLock
from acclimate.store.records import Damaged, Entry, Index, Manifest, Version

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

# What systems, and a first write that was killed, leave in a folder that is otherwise empty.
_LITTER = {".ds_store", "thumbs.db", "desktop.ini", "lost+found", ".gitkeep", LOCK, records.NEXT_INDEX}
_LITTER_PREFIXES = ("._", ".nfs", ".filelock-")


class Folder:
    """Reads and writes one model's or one stream's folder.

    Reading takes no lock and writes nothing. Each call sees one whole version; to see the same one across
    calls while someone else writes, pass `current()` as their `version`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        # A stream may outlive a change of working directory.
        self._root = self.path.absolute()
        self._lock = WriterLock(self._root)
        self._writing = threading.Lock()

    def __repr__(self) -> str:
        return f"Folder({str(self.path)!r})"

    def exists(self) -> bool:
        """Whether Acclimate has saved a version here, even one that is damaged or of a newer format."""
        try:
            return self._index() is not None
        except AcclimateError:
            return True

    def kind(self) -> str:
        return self._saved().kind

    def versions(self) -> list[Version]:
        """Oldest first. After a rollback, some are newer than the current one."""
        return [Version(entry.number, entry.created, entry.note) for entry in self._saved().entries.values()]

    def current(self) -> int:
        return self._entry(self._saved(), None).number

    def meta(self, version: int | None = None) -> dict[str, Any]:
        return self._read(version, lambda entry: records.read_manifest(self._root, entry.manifest).meta)

    def has(self, name: str, version: int | None = None) -> bool:
        return name in self._entry(self._saved(), version).files

    def tensors(self, name: str, version: int | None = None) -> dict[str, Tensor]:
        """The tensors saved under `name`, on the CPU, after checking their checksum."""

        def load(entry: Entry) -> dict[str, Tensor]:
            if name not in entry.files:
                raise AcclimateError(
                    f"Version {entry.number} of {self.path} holds {sorted(entry.files)}, not {name!r}. "
                    "Check that this is the right folder."
                )
            return tensor_files.get(self._root, entry.files[name])

        return self._read(version, load)

    def verify(self, version: int | None = None) -> None:
        """Check every file of a version against its checksum, without importing torch."""
        self._read(version, self._verify)

    def check_writable(self) -> None:
        """Refuse a file, a folder of a newer format, or a non-empty folder of someone else's making."""
        try:
            if os.path.lexists(self._root) and not self._root.is_dir():
                raise AcclimateError(f"{self.path} is not a folder. Name a new or empty folder.")
            # Listing comes first: a writer puts the index in place before anything else.
            names = sorted(path.name for path in self._root.iterdir()) if self._root.is_dir() else []
            if self._index() is not None or records.INDEX in names:
                return
        except Damaged:
            if records.MANIFESTS in names:
                return  # It is ours, and `rollback` needs the lock to mend it.
        except OSError as error:
            raise cannot_write(self.path, error) from error
        for name in names:
            if not is_litter(name):
                raise AcclimateError(
                    f"{self.path} is not empty (it holds {name!r}) and Acclimate did not make it. "
                    "Name a new or empty folder."
                )

    def lock(self) -> AbstractContextManager[None]:
        """Keep other writers out, in this process or another. This object may take it again."""
        return self._lock.hold(self.check_writable)

    def write(
        self, kind: str, meta: dict[str, Any], tensors: Mapping[str, Mapping[str, Tensor]], note: str = ""
    ) -> int:
        """Save a new version, which holds exactly what is given, and switch to it. Returns its number."""
        meta = records.as_stored(meta)
        encoded = {name: tensor_files.encode(name, group) for name, group in tensors.items()}
        files = {name: records.checksum(data) for name, data in encoded.items()}
        with self.lock(), self._writing:
            old = self._index() or Index(kind, None, {})
            if old.kind != kind:
                raise AcclimateError(
                    f"{self.path} is a {old.kind} folder and cannot hold a {kind}. Name another folder."
                )
            entry = Entry(max(old.entries, default=0) + 1, _now(), note, old.current, files)
            new = history.thin(Index(kind, entry.number, {**old.entries, entry.number: entry}))
            try:
                if not old.entries:
                    # An empty index marks what follows as ours, should this first write be killed.
                    records.write_index(self._root, old)
                for name, data in encoded.items():
                    tensor_files.put(self._root, files[name], data)
                records.write_manifest(self._root, Manifest(kind, entry, meta))
                records.write_index(self._root, new)
            except BaseException as error:
                self._abandon(old)
                if isinstance(error, OSError):
                    raise cannot_write(self.path, error) from error
                raise
            history.sweep(self._root, new.entries.values())
            return entry.number

    def rollback(self, to: int | None = None) -> int:
        """Switch to version `to`, or to the nearest intact one that led to the current one.

        No version is removed, so `to` can also undo a rollback. A damaged index is rebuilt, and the newest
        intact version becomes current. Returns the number that is now current.
        """
        if not self.exists():
            raise self._not_ours()
        with self.lock(), self._writing:
            try:
                index = self._saved()
            except Damaged:
                index = records.rebuild_index(self._root)
            number = self._previous(index) if to is None else to
            if to is not None and not self._intact(self._entry(index, to)):
                raise AcclimateError(
                    f"Version {to} of {self.path} is damaged. Choose another of {_listed(index)}."
                )
            try:
                records.write_index(self._root, replace(index, current=number))
            except OSError as error:
                raise cannot_write(self.path, error) from error
            return number

    def remove(self, kind: str) -> None:
        """Delete every version of a `kind` folder, even a damaged one. Files of others' making stay."""
        if not self.exists():
            return
        with self.lock(), self._writing:
            try:
                found = self.kind()
            except Damaged:
                found = records.rebuild_index(self._root).kind or kind
            if found != kind:
                raise AcclimateError(f"{self.path} is a {found} folder, not a {kind}, so it was left alone.")
            # The empty index is the switch: after a kill, the folder is whole or holds no version.
            empty = Index(kind, None, {})
            try:
                records.write_index(self._root, empty)
            except OSError as error:
                raise cannot_write(self.path, error) from error
            self._abandon(empty)
        with suppress(OSError):
            self._root.rmdir()

    def _index(self) -> Index | None:
        """None where no write has been completed."""
        try:
            manifests = self._root.glob(f"{records.MANIFESTS}/*.json")
            if not (self._root / records.INDEX).exists() and not any(map(records.is_manifest, manifests)):
                return None
        except OSError as error:
            raise AcclimateError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from error
        index = records.read_index(self._root)
        return index if index.entries else None

    def _saved(self) -> Index:
        index = self._index()
        if index is None:
            raise self._not_ours()
        return index

    def _not_ours(self) -> AcclimateError:
        problem = "holds nothing that Acclimate saved" if self._root.exists() else "does not exist"
        return AcclimateError(f"{self.path} {problem}. Name a model folder or a state folder.")

    def _entry(self, index: Index, version: int | None) -> Entry:
        number = index.current if version is None else version
        if number is None or number not in index.entries:
            raise AcclimateError(f"{self.path} has no version {number}. Choose one of {_listed(index)}.")
        return index.entries[number]

    def _read(self, version: int | None, read: Callable[[Entry], T]) -> T:
        index = self._saved()
        while True:
            try:
                return read(self._entry(index, version))
            except Damaged:
                # A writer may have thinned this version out since the index was read.
                seen, index = index, self._saved()
                if index == seen:
                    raise

    def _verify(self, entry: Entry) -> None:
        records.read_manifest(self._root, entry.manifest)
        for digest in entry.files.values():
            tensor_files.verified(self._root, digest)

    def _intact(self, entry: Entry) -> bool:
        try:
            self._verify(entry)
        except Damaged:
            return False
        return True

    def _previous(self, index: Index) -> int:
        earlier = list(reversed(index.entries)) if index.current is None else index.ancestors(index.current)
        for number in earlier:
            if self._intact(index.entries[number]):
                return number
        others = [n for n, entry in index.entries.items() if n != index.current and self._intact(entry)]
        if others:
            remedy = f"Name one of {', '.join(map(str, others))} with --to."
        elif index.current is not None and self._intact(index.entries[index.current]):
            remedy = f"It stays at version {index.current}; to start afresh, use a new folder."
        else:
            remedy = "Restore it from a copy, or start afresh in a new folder."
        raise AcclimateError(f"{self.path} has no earlier version that is intact. {remedy}")

    def _abandon(self, old: Index) -> None:
        """Give back the space of a failed write, unless it failed after the switch."""
        with suppress(OSError, AcclimateError):
            now = self._index()
            if now is not None and now != old:
                return
            history.sweep(self._root, old.entries.values())
            if now is None:
                for part in (records.MANIFESTS, records.TENSORS):
                    with suppress(FileNotFoundError):
                        (self._root / part).rmdir()
                (self._root / records.INDEX).unlink()


def is_litter(name: str) -> bool:
    """Whether a folder that holds a file of this name still counts as empty."""
    return name.lower() in _LITTER or name.startswith(_LITTER_PREFIXES) or bool(TEMPORARY.fullmatch(name))


def _listed(index: Index) -> str:
    return f"its versions ({', '.join(map(str, index.entries)) or 'none is left'})"


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
