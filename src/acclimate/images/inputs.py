"""Turn what the user names (files, folders, lists, images in memory) into one ordered stream of items."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from acclimate.errors import AcclimateError
from acclimate.images.labels import Classes, LabelMatcher, fold_case, unambiguous
from acclimate.images.lists import read_list

if TYPE_CHECKING:
    from acclimate.images.decode import Source

Inputs: TypeAlias = "Source | Item | Iterable[Source | Item]"

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".avif", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm"}
    # These cannot be decoded, but they are photographs: each gets an error row rather than no row.
    | {".heic", ".heif", ".jxl"}
)
LIST_SUFFIXES = frozenset({".csv", ".tsv"})
_SPREADSHEET_SUFFIXES = frozenset({".xlsx", ".xls", ".ods"})

# Hidden on their own systems, and full of thumbnails and deleted pictures.
_SYSTEM_FOLDERS = frozenset({"__macosx", "$recycle.bin", "system volume information", "@eadir"})
_DIGITS = re.compile(r"([0-9]+)")


@dataclass(frozen=True)
class Item:
    """One input, not yet decoded.

    `name` is the row's `path`, and can always be written as UTF-8. `unmatched_label` is a list's `label`
    cell that names no class. `error` is set where the input is already known to be unreadable.
    """

    name: str
    source: Source = field(compare=False, repr=False)
    label: str | None = None
    unmatched_label: str | None = None
    error: str | None = None


def iter_items(inputs: Inputs, classes: Classes = ()) -> Iterator[Item]:
    """Yield an item for each image of one input or of several, in order and lazily.

    `classes` holds the class names, or maps each accepted spelling to its class name.
    """
    match = LabelMatcher(classes)
    for position, source in enumerate(_each(inputs)):
        if isinstance(source, Item):
            yield source
        elif isinstance(source, str | os.PathLike):
            yield from _from_path(source, match)
        else:
            yield Item(f"<image {position}>", source)


def survey(inputs: Inputs, classes: Classes = ()) -> int:
    """Count the items without opening an image. Refuses a missing input, a bad list, or no images at all.

    This reads `inputs` once, so a generator is used up.
    """
    count = sum(1 for _ in iter_items(inputs, classes))
    if count == 0:
        where = ", ".join(map(str, _each(inputs))) or "an empty list of inputs"
        raise AcclimateError(
            f"Found no images in {where}. Name image files, a folder that holds some (such as .jpg or .png), "
            "or a CSV list of them."
        )
    return count


def is_input(path: str | os.PathLike[str], inputs: Inputs) -> bool:
    """Whether writing to `path` would replace a list or an image of `inputs`, by any name or link."""
    target = _identity(path)
    if target is None:
        return False
    for source in _each(inputs):
        for file in _files(source):
            if isinstance(file, str | os.PathLike) and _identity(file) == target:
                return True
    return False


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts frame2 before frame10, whatever the letter case."""
    folded = fold_case(name)
    parts = _DIGITS.split(folded.rpartition(".")[0] if _suffix(folded) in IMAGE_SUFFIXES else folded)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def _each(inputs: Any) -> Iterable[Any]:
    """Tell one input from several. An array is several only if it has a fourth axis."""
    single = isinstance(inputs, str | bytes | bytearray | memoryview | os.PathLike | Mapping)
    if single or not isinstance(inputs, Iterable) or getattr(inputs, "ndim", 4) in (0, 2, 3):
        return [inputs]
    return inputs


def _files(source: Any) -> Iterator[Any]:
    yield source
    for item in iter_items([source]):
        # A PIL image remembers the file that it was opened from.
        yield getattr(item.source, "filename", item.source)


def _from_path(given: str | os.PathLike[str], match: LabelMatcher) -> Iterator[Item]:
    path = Path(given)
    try:
        os.stat(given)  # noqa: PTH116 - Path("") would stand for the working directory.
    except (OSError, ValueError) as error:
        missing = isinstance(error, FileNotFoundError)
        problem = "does not exist" if missing else f"cannot be read ({getattr(error, 'strerror', error)})"
        raise AcclimateError(
            f"The input '{_printable(given)}' {problem}. Name an image, a folder or a CSV list."
        ) from error
    # Unlike resolve(), this keeps the name that the user gave to a link.
    absolute = Path(os.path.normpath(path.absolute()))
    if path.is_dir():
        yield from _walk(path, match(absolute.name), match, frozenset())
    elif _suffix(path.name) in LIST_SUFFIXES:
        yield from _from_list(path, match)
    elif _suffix(path.name) in _SPREADSHEET_SUFFIXES:
        raise AcclimateError(f"{path} is a spreadsheet. Save it as 'CSV UTF-8' and name that file.")
    else:
        yield Item(_printable(path), path, match(absolute.parent.name))


def _walk(folder: Path, label: str | None, match: LabelMatcher, above: frozenset[object]) -> Iterator[Item]:
    identity = _identity(folder)
    if identity in above:  # A link back to a folder that is being read.
        return
    try:
        files, folders = _scan(folder)
    except OSError as error:
        message = f"cannot be listed ({error.strerror}). Check its rights."
        if not above:
            raise AcclimateError(f"The folder {_printable(folder)} {message}") from error
        yield Item(_printable(folder), folder, error=f"The folder {message}")
        return
    for name in sorted([*files, *folders], key=natural_key):
        path = folder / name
        if name in folders:
            yield from _walk(path, match(name) or label, match, above | {identity})
        else:
            yield Item(_printable(path), path, label)


def _scan(folder: Path) -> tuple[list[str], set[str]]:
    files, folders = [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FOLDERS:
                continue
            try:
                is_folder = entry.is_dir()
            except OSError:  # A link that leads to itself.
                is_folder = False
            if is_folder:
                folders.add(entry.name)
            elif _suffix(entry.name) in IMAGE_SUFFIXES:
                files.append(entry.name)
    return files, folders


def _from_list(path: Path, match: LabelMatcher) -> Iterator[Item]:
    spellings = lru_cache(maxsize=8)(_spellings)
    for row in read_list(path):
        file = _locate(path.parent, row.path, spellings)
        label = match(row.label) if row.label else None
        yield Item(_printable(file), file, label, unmatched_label=row.label if label is None else None)


def _locate(base: Path, cell: str, spellings: Callable[[Path], dict[str, str | None]]) -> Path:
    """Find a listed file as written, or else as Windows and macOS would: by either slash, in any case."""
    if os.path.lexists(literal := base / cell):
        return literal
    written = Path(cell.replace("\\", "/"))
    found = base
    for part in written.parts:
        name = part if os.path.lexists(found / part) else spellings(found).get(fold_case(part))
        if name is None:
            return base / written
        found /= name
    return found


def _spellings(folder: Path) -> dict[str, str | None]:
    try:
        return unambiguous(((path.name, path.name) for path in folder.iterdir()), fold_case)
    except (OSError, ValueError):
        return {}


def _identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _printable(path: str | os.PathLike[str]) -> str:
    """Bytes of a name that are not UTF-8 are shown as escapes, such as \\xe9."""
    return os.fspath(path).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
