"""Match a folder's name or a list's cell to a class, by name."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

Classes: TypeAlias = Mapping[str, str] | Sequence[str]


def fold_case(text: str) -> str:
    """The same text for spellings that differ in letter case or in Unicode form."""
    return unicodedata.normalize("NFKC", text).casefold()


def unambiguous(pairs: Iterable[tuple[str, str]], fold: Callable[[str], str]) -> dict[str, str | None]:
    """Map folded spellings to their meanings, and to None where two meanings meet."""
    table: dict[str, str | None] = {}
    for spelling, meaning in pairs:
        key = fold(spelling)
        table[key] = meaning if table.get(key, meaning) == meaning else None
    return table


class LabelMatcher:
    """Finds the class that a text names: exactly, or else loosely where only one class fits."""

    def __init__(self, classes: Classes) -> None:
        spellings = dict(classes) if isinstance(classes, Mapping) else {}
        names = classes.values() if isinstance(classes, Mapping) else classes
        self._exact = {name: name for name in names} | spellings
        self._loose: dict[str, str | None] | None = None

    def __call__(self, text: str) -> str | None:
        if text in self._exact:
            return self._exact[text]
        if self._loose is None:
            self._loose = unambiguous(self._exact.items(), _fold)
        return self._loose.get(_fold(text))


def _fold(text: str) -> str:
    return " ".join(fold_case(text).replace("_", " ").split())
