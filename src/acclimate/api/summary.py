"""The totals of a run and its curve over the stream, in memory that doesn't grow with the images."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, Self

from acclimate.api.rows import Row

if TYPE_CHECKING:
    from acclimate.models.adapter import Adapter

_MAX_BINS = 128
_MAX_FAILURES = 10


@dataclass
class Tally:
    """Sums over consecutive rows that have an answer."""

    images: int = 0
    confidence: float = 0
    labelled: int = 0
    correct: int = 0
    compared: int = 0
    frozen_correct: int = 0

    def add(self, row: Row) -> None:
        self.images += 1
        self.confidence += row.confidence or 0
        if row.truth is not None:
            self.labelled += 1
            self.correct += row.label == row.truth
            self.compared += row.frozen_label is not None
            self.frozen_correct += row.frozen_label == row.truth

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def mean_confidence(self) -> float | None:
        return self.confidence / self.images if self.images else None

    @property
    def accuracy(self) -> float | None:
        return self.correct / self.labelled if self.labelled else None

    @property
    def frozen_accuracy(self) -> float | None:
        return self.frozen_correct / self.compared if self.compared else None


class Summary:
    """Takes a run's rows as they come. Positions count answered images, as the adapter's events do."""

    def __init__(self, model: str, adapter: "Adapter[Any] | None" = None) -> None:
        self.model = model
        self.adapter = adapter
        self.start = adapter.images if adapter else 0
        self.failed = 0
        self.failures: list[Row] = []
        self.unmatched = 0
        self.unmatched_example: str | None = None
        self.predicted: Counter[str] = Counter()
        self.bins: list[Tally] = []
        self._width = 1
        self._old_events = set(adapter.events) if adapter else set()

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if row.label is None:
                self.failed += 1
                if len(self.failures) < _MAX_FAILURES:
                    self.failures.append(row)
                continue
            if row.unmatched_label:
                self.unmatched += 1
                self.unmatched_example = self.unmatched_example or row.unmatched_label
            self.predicted[row.label] += 1
            self._open_bin().add(row)

    def to_dict(self) -> dict[str, Any]:
        """The summary as JSON. Accuracies are shares of the labelled images, from 0 to 1."""
        total = sum(self.bins, Tally())
        adapter = self.adapter
        events = [event for event in adapter.events if event not in self._old_events] if adapter else []
        return {
            "model": self.model,
            "method": adapter.method if adapter else None,
            "images": total.images + self.failed,
            "failed": self.failed,
            "labelled": total.labelled,
            "unmatched_labels": self.unmatched,
            "accuracy": total.accuracy,
            "frozen_accuracy": total.frozen_accuracy,
            "mean_confidence": total.mean_confidence,
            "stream_images": adapter.images if adapter else None,
            "status": adapter.status() if adapter else {},
            "events": [event._asdict() for event in events],
        }

    def _open_bin(self) -> Tally:
        if self.bins and self.bins[-1].images < self._width:
            return self.bins[-1]
        if len(self.bins) == _MAX_BINS:
            self.bins = [a + b for a, b in zip(self.bins[::2], self.bins[1::2], strict=True)]
            self._width *= 2
        self.bins.append(Tally())
        return self.bins[-1]
