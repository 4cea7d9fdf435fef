"""The folder that a segmenter's masks are written to."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from acclimate.api.rows import Row
from acclimate.errors import AcclimateError
from acclimate.images.labels import fold_case
from acclimate.images.masks import write_mask
from acclimate.images.paths import MASKS_MARKER, is_output, printable
from acclimate.store.atomic import cannot_write, make_folders, replacing

_LONGEST_NAME = 200  # bytes, which leaves room for a number and the ending


def default_folder(out: Path | None, *, force: bool) -> Path:
    """Beside the rows, under the first name that holds nothing. `force` takes an earlier run's."""
    first = Path("acclimate-masks") if out is None else out.with_name(f"{out.stem}-masks")
    return next(each for each in _numbered(first) if _is_free(each) or (force and is_output(each)))


def check_folder(folder: Path, files: Iterable[str | os.PathLike[str]], *, force: bool) -> None:
    """Refuse a folder that is someone else's, or holds any of the `files` that the run reads."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise AcclimateError(f"--masks '{folder}' can't be written. Name a folder that you can write to.")
    if not (_is_free(folder) or is_output(folder)):
        raise AcclimateError(
            f"--masks '{folder}' holds files that Acclimate didn't write. Name a new folder for the answers; "
            "true masks are given with --true-masks."
        )
    inside = folder.resolve()
    for file in files if folder.exists() else ():
        if Path(os.path.realpath(file)).is_relative_to(inside):
            raise AcclimateError(
                f"--masks '{folder}' holds '{file}', which this run reads. Name another folder."
            )
    if not (_is_free(folder) or force):
        raise AcclimateError(
            f"--masks '{folder}' holds earlier masks. Name another, or write to it with --force."
        )


class MaskWriter:
    """Writes each mask under its input's own relative path. A name that is taken gets -2, -3 and so on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._uses: dict[str, int] = {}
        # A video's frames share one claim, so that the names of a long one take no memory.
        self._video: tuple[str, int, Path] | None = None

    def __call__(self, row: Row) -> Row:
        """Write the mask of `row`, if it has one. Returns the row with the file's path."""
        if row.mask is None or row.mask_name is None:
            return row
        name = self._name(row, Path(*map(_plain, row.mask_name.parts)))
        path = self.folder / name.with_name(f"{name.name}.png")
        try:
            if not is_output(self.folder):
                make_folders(self.folder)
                (self.folder / MASKS_MARKER).touch()
            if not path.parent.resolve().is_relative_to(self.folder.resolve()):
                raise AcclimateError(f"'{path.parent}' is a link out of the masks' folder. Remove the link.")
            make_folders(path.parent)
            with replacing(path) as file:
                write_mask(row.mask, file)
        except OSError as error:
            raise cannot_write(path, error) from error
        return replace(row, mask_path=printable(path))

    def _name(self, row: Row, wanted: Path) -> Path:
        if row.frame is None or row.box is not None:
            return self._claim(
                wanted if row.frame is None else wanted.parent.with_name("-".join(wanted.parts[-2:]))
            )
        same = self._video is not None and self._video[0] == row.path and self._video[1] < row.frame
        folder = self._video[2] if self._video and same else self._claim(wanted.parent)
        self._video = row.path, row.frame, folder
        name = folder / wanted.name
        # An image of that name may lie in a folder that is named like the video.
        return self._claim(name) if _key(name) in self._uses else name

    def _claim(self, wanted: Path) -> Path:
        name = wanted
        while _key(name) in self._uses:
            self._uses[_key(wanted)] += 1
            name = wanted.with_name(f"{wanted.name}-{self._uses[_key(wanted)]}")
        self._uses[_key(name)] = 1
        return name


def _key(name: Path) -> str:
    """Some file systems take names that differ only in case for one."""
    return fold_case(name.as_posix())


def _plain(part: str) -> str:
    """A name that is neither hidden, nor too long, nor that of a folder which looks like a mask."""
    text = printable(part).replace("\\", "_").encode()[:_LONGEST_NAME].decode(errors="ignore").lstrip(".")
    return f"{text}_" if not text or text.lower().endswith(".png") else text


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in count(2))


def _is_free(folder: Path) -> bool:
    return not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))
