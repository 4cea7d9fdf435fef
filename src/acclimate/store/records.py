"""The JSON files of a folder: their names, their fields and their checksums."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from acclimate.errors import AcclimateError
from acclimate.store.atomic import make_folders, replacing

FORMAT_VERSION = 1

INDEX = "acclimate.json"
NEXT_INDEX = ".acclimate.json.tmp"
MANIFESTS = "versions"
TENSORS = "tensors"
MANIFEST_NAME = re.compile(r"[0-9]{6,}\.json")
TENSORS_NAME = re.compile(r"[0-9a-f]{64}\.safetensors")


class Damaged(AcclimateError):
    """A stored file is missing, or is not what was written."""

    def __init__(self, folder: Path, name: str, problem: str) -> None:
        super().__init__(folder, name, problem)

    def __str__(self) -> str:
        folder, name, problem = self.args
        return (
            f"{folder} is damaged: {name} {problem}. "
            f"Restore it from a copy, or run `acclimate rollback {folder}` to return to an intact version."
        )


class Version(NamedTuple):
    """One saved state of a folder. `created` is in UTC."""

    number: int
    created: datetime
    note: str


@dataclass(frozen=True)
class Entry:
    """A version, the version it was made from, and the SHA-256 of each of its tensor files by name."""

    number: int
    created: datetime
    note: str
    parent: int | None
    files: dict[str, str]

    @property
    def manifest(self) -> str:
        return f"{MANIFESTS}/{self.number:06d}.json"

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "created": self.created.isoformat()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        # Paths are built from numbers and checksums alone, so no stored name can lead out of the folder.
        if not all(TENSORS_NAME.fullmatch(f"{digest}.safetensors") for digest in data["files"].values()):
            raise ValueError("not a checksum")
        number, parent = int(data["number"]), None if data["parent"] is None else int(data["parent"])
        if parent is not None and parent >= number:
            raise ValueError("a version older than its parent")
        return cls(number, datetime.fromisoformat(data["created"]), str(data["note"]), parent, data["files"])


@dataclass(frozen=True)
class Index:
    """Which versions there are, oldest first, and which is current. Replacing it commits a write."""

    kind: str
    current: int | None
    entries: dict[int, Entry]

    def ancestors(self, number: int) -> list[int]:
        """The versions that led to this one, nearest first."""
        found = []
        parent = self.entries[number].parent
        while parent in self.entries:
            assert parent is not None
            found.append(parent)
            parent = self.entries[parent].parent
        return found

    def keeping(self, numbers: set[int]) -> "Index":
        """Drop the other versions. One that loses its parent takes its nearest remaining ancestor."""
        entries = {
            number: replace(entry, parent=next((n for n in self.ancestors(number) if n in numbers), None))
            for number, entry in self.entries.items()
            if number in numbers
        }
        return replace(self, entries=entries)


class Manifest(NamedTuple):
    """A version's own file. It repeats its line of the index, so that a lost index can be rebuilt."""

    kind: str
    entry: Entry
    meta: dict[str, Any]


_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


def find_index(folder: Path) -> Index | None:
    """None where no write has been completed."""
    try:
        if not (folder / INDEX).exists() and not any(map(_is_manifest, folder.glob(f"{MANIFESTS}/*.json"))):
            return None
    except OSError as error:
        raise AcclimateError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error
    index = read_index(folder)
    return index if index.entries else None


def read_index(folder: Path) -> Index:
    return _parse_index(folder, read_bytes(folder, INDEX))


@lru_cache(maxsize=4)  # Opening a model looks up each of its files, of which it may have hundreds.
def _parse_index(folder: Path, data: bytes) -> Index:
    content = _decode(folder, INDEX, data)
    with suppress(*_MALFORMED):
        entries = {entry.number: entry for entry in map(Entry.from_json, content["versions"])}
        if content["current"] in entries or (content["current"] is None and not entries):
            return Index(str(content["kind"]), content["current"], entries)
    raise Damaged(folder, INDEX, "has missing or invalid fields")


def write_index(folder: Path, index: Index) -> None:
    versions = [entry.to_json() for entry in index.entries.values()]
    with replacing(folder / INDEX, via=NEXT_INDEX, result=index.current is not None) as file:
        file.write(_encode({"kind": index.kind, "current": index.current, "versions": versions}))


def read_manifest(folder: Path, name: str) -> Manifest:
    content = _decode(folder, name, read_bytes(folder, name))
    with suppress(*_MALFORMED):
        entry = Entry.from_json(content["version"])
        if entry.manifest == name:
            return Manifest(str(content["kind"]), entry, dict(content["meta"]))
    raise Damaged(folder, name, "has missing or invalid fields")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    kind, entry, meta = manifest
    make_folders(folder / MANIFESTS)
    with replacing(folder / entry.manifest) as file:
        file.write(_encode({"kind": kind, "version": entry.to_json(), "meta": meta}))


def _is_manifest(path: Path) -> bool:
    """Tells a folder of ours that lost its index from someone else's with the same file names."""
    with suppress(AcclimateError):
        read_manifest(path.parent.parent, f"{MANIFESTS}/{path.name}")
        return True
    return False


def rebuild_index(folder: Path) -> Index:
    """List the versions whose manifests are intact. None of them is current."""
    kind, entries = "", {}
    for path in (folder / MANIFESTS).glob("*.json"):
        with suppress(Damaged):
            kind, entry, _ = read_manifest(folder, f"{MANIFESTS}/{path.name}")
            entries[entry.number] = entry
    # A manifest names the parent it had when written, which may have been thinned out since.
    for number, entry in entries.items():
        if entry.parent is not None:
            parent = max((other for other in entries if other <= entry.parent), default=None)
            entries[number] = replace(entry, parent=parent)
    return Index(kind, None, dict(sorted(entries.items())))


def as_stored(meta: dict[str, Any]) -> dict[str, Any]:
    """What `meta` will be when it is read back. Refuses what JSON cannot hold."""
    try:
        return json.loads(json.dumps(meta, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise AcclimateError(
            f"The settings cannot be saved ({error}). Use text, finite numbers, lists and dictionaries."
        ) from error


def read_bytes(folder: Path, name: str) -> bytes:
    with reading(folder, name):
        return (folder / name).read_bytes()


@contextmanager
def reading(folder: Path, name: str) -> Iterator[None]:
    """Turn a failure to read a stored file into a refusal."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise Damaged(folder, name, "is missing") from error
    except PermissionError as error:
        raise AcclimateError(f"Cannot read {folder / name}: {error.strerror}. Check its rights.") from error
    except OSError as error:
        raise Damaged(folder, name, f"cannot be read ({error.strerror})") from error


def newer_format(what: object, version: object) -> AcclimateError:
    return AcclimateError(
        f"{what} has format version {version}, which is newer than the {FORMAT_VERSION} that this "
        "Acclimate reads. Install a newer Acclimate."
    )


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _seal(content: Any) -> str:
    # Of the values rather than the file, so that a copy with other line ends still opens.
    return checksum(json.dumps(content, separators=(",", ":")).encode())


def _decode(folder: Path, name: str, data: bytes) -> Any:
    try:
        record = json.loads(data)
        version = record["format_version"]
        newer = version > FORMAT_VERSION
        intact = version == FORMAT_VERSION and record["sha256"] == _seal(record["content"])
    except _MALFORMED as error:
        raise Damaged(folder, name, "is not the JSON that was written") from error
    if newer:
        raise newer_format(folder, version)
    if not intact:
        raise Damaged(folder, name, "does not match its checksum")
    return record["content"]


def _encode(content: dict[str, Any]) -> bytes:
    record = {"format_version": FORMAT_VERSION, "sha256": _seal(content), "content": content}
    return json.dumps(record, indent=1).encode() + b"\n"
