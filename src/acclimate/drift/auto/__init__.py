"""`auto`: correct as much of a stream's shift as its mix of classes can't explain. It takes no gradients.

Each image is placed by its `signature` among the recent ones in `memory`. The network runs once, while
`realign` moves its layers back towards the source's moments, as far as the `corrector` allows. A network
with no moments to go by gets `filters` instead. Under drift, unsure images get a second look in the
`mirror`. `watch` compares a few with the frozen model, and `monitor` turns all that into events. A
segmenter's frames go to `dense`.
"""

from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from acclimate.drift.auto.corrector import FEW, Corrector
from acclimate.drift.auto.dense import Frames
from acclimate.drift.auto.filters import Filters
from acclimate.drift.auto.memory import Memory, View
from acclimate.drift.auto.mirror import Mirror
from acclimate.drift.auto.monitor import Monitor, Note
from acclimate.drift.auto.signature import signature
from acclimate.drift.auto.watch import Watch
from acclimate.models.adapter import Adapter
from acclimate.models.settings import Settings
from acclimate.models.state import prefixed

_CHUNK = 128  # A larger batch would replace the whole memory at once.
_THRIFT = 0.7  # of the effort, for small batches, whose second run costs more an image
_FILTERED = 0.01  # the correction that a filtered image counts as
_SETTLED = 32  # images, before the mix of classes is reported
_FRAME = 4  # images that a segmenter's frame counts as, for the events


class AutoSettings(Settings):
    """`auto` is meant to run as it is."""

    effort: float = Field(0.42, ge=0, le=1)  # about the largest share of the images to run a second time
    mirror: bool = True


class Auto(Adapter[AutoSettings]):
    """The default method."""

    method = "auto"
    schema = AutoSettings
    reads = ("counts", "direction", "moments.")
    in_place = False
    keeps_scale = True
    by_class = ("mirror.tests", "watch.chances")
    of_classes = ("corrector.directions", "corrector.scout.", "filters.sums")
    on_maps = MappingProxyType({})

    def status(self) -> dict[str, Any]:
        if self._example is None:
            return {"mode": "steady"}
        state = self._monitor.state
        return {
            "mode": "frozen" if state.rest else "adapting" if state.drifting else "steady",
            "correction": round(state.correction, 4),
        } | ({} if self._frames else {"class_concentration": round(state.concentration, 3)})

    def _build(self, example: Tensor) -> None:
        self._is_image = example.ndim == 4 and example.is_floating_point()
        self._monitor = Monitor()
        self._frames = (
            Frames(self.network, self.calibration, self.normalization) if self.network.dense else None
        )
        if self._frames is None:
            self._mirror = Mirror(self.network.num_classes)
            self._forget()

    def _forget(self) -> None:
        """Start afresh on everything that the stream's conditions have shaped."""
        self._memory, self._corrector = Memory(self.network.device), Corrector(self.network, self.calibration)
        self._watch = Watch(self.network.num_classes)
        blind = self._corrector.blind and self._is_image
        self._filters = Filters(self.network, self.normalization) if blind else None

    def _tensors(self) -> dict[str, Tensor]:
        if self._frames:
            return prefixed(frames=self._frames.tensors(), monitor={"values": self._monitor.values})
        return prefixed(
            memory=self._memory.tensors(),
            corrector=self._corrector.tensors(),
            filters=self._filters.tensors() if self._filters else {},
            mirror=self._mirror.tensors(),
            watch=self._watch.tensors(),
            monitor={"values": self._monitor.values},
        )

    def _predict(self, batch: Tensor) -> Tensor:
        if self._frames:  # One at a time, so that each frame skips the steps that it doesn't need.
            return torch.cat([self._frames.predict(frame) for frame in batch.split(1)])
        return self._predictor()(batch)

    def _predictor(self) -> Callable[[Tensor], Tensor]:
        if self._frames:
            return self._frames.predict
        if not self._memory.counts.any():
            return self.network
        read = self._corrector.reader()

        def predict(batch: Tensor) -> Tensor:
            view = self._memory.look(signature(batch, self.normalization))
            expected, _, shown = self._prepare(batch, view)
            return read(shown, view, expected)

        return predict

    def _prepare(self, batch: Tensor, view: View) -> tuple[Tensor, Tensor | None, Tensor]:
        """The expected concentration, the evidence for the filters if they serve, and the images to run."""
        expected = self._corrector.concentration.expected(view, self._memory.counts)
        if self._filters is None:
            return expected, None, batch
        evidence = self._filters.evidence(view)
        return expected, evidence, self._filters.apply(batch, evidence > 1)

    def _learn(self, batch: Tensor) -> Tensor:
        if self._frames:
            return torch.cat([self._learn_frame(self._frames, frame) for frame in batch.split(1)])
        return torch.cat([self._learn_chunk(chunk) for chunk in batch.tensor_split(-(-len(batch) // _CHUNK))])

    def _learn_frame(self, frames: Frames, frame: Tensor) -> Tensor:
        logits, size = frames.learn(frame, self.settings.effort, mirror=self.settings.mirror)
        self._record(self._monitor.observe(_FRAME, size, None))
        return logits

    def _learn_chunk(self, batch: Tensor) -> Tensor:
        state, corrector = self._monitor.state, self._corrector
        if state.rest:
            self._record(self._monitor.rest(len(batch)))
            return self.network.logits(batch)

        redundancy = corrector.concentration.redundancy(self._memory.counts)
        view = self._memory.meet(signature(batch, self.normalization), redundancy)
        expected, evidence, shown = self._prepare(batch, view)
        (run, size, _, mix, recent), checked = corrector.learn(shown, view, expected, self.generator)
        effort = self.settings.effort * (1 if len(batch) >= FEW else _THRIFT) - checked / len(batch)
        self._memory.accept(view)

        def again(images: Tensor, rows: Tensor) -> Tensor:
            return corrector.realigner.again(images, run, rows)

        if (filters := self._filters) and evidence is not None:
            spent, filtered = filters.learn(
                view, evidence, run.logits, lambda rows, on: again(filters.apply(batch[rows], on), rows)
            )
            size, effort = size + _FILTERED * filtered, effort - spent
        self._record(self._monitor.observe(len(batch), size, mix if recent >= _SETTLED else None))

        drifting = self._monitor.state.drifting
        if drifting and self._watch.compare(run.logits, lambda rows: self.network.logits(batch[rows])):
            self._record(self._monitor.judge(self._watch.verdict(mix)))
            if self._monitor.state.rest:
                self._forget()
                return self.network.logits(batch)
        # Without moments nothing tells whether the images have drifted, so the second look is always on.
        if self.settings.mirror and self._is_image and (drifting or corrector.blind):
            return self._mirror.refine(run.logits, lambda rows: again(shown[rows].flip(-1), rows), effort)
        return run.logits

    def _record(self, notes: Iterable[Note]) -> None:
        for kind, detail in notes:
            self._note(kind, detail)
