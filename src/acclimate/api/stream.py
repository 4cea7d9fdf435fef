"""One camera's adapter, and the folder that keeps its state."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from acclimate.api.cards import ModelIdentity, StreamCard, refuse_inside
from acclimate.api.rows import Row
from acclimate.errors import AcclimateError
from acclimate.images.inputs import Inputs
from acclimate.store import Folder

if TYPE_CHECKING:
    from acclimate.api.model import Model
    from acclimate.drift.adapter import Adapter


class Stream:
    """Predicts and adapts, in order of arrival. `Model.stream` makes one.

    A batch is saved only after `iter_adapt` has handed over its rows and the caller has dealt with them.
    """

    def __init__(
        self,
        model: "Model",
        adapter: "Adapter[Any]",
        folder: Folder | None,
        held: ExitStack,
        *,
        seed: int,
        save_every: float,
    ) -> None:
        self.model = model
        self.adapter = adapter
        self._folder = folder
        self._held = held
        self._seed = seed
        self._save_every = save_every
        self._saved_at = time.monotonic()
        self._saved_images = adapter.images
        self._delivering = False
        self._closed = False

    @classmethod
    def open(
        cls,
        model: "Model",
        state_dir: str | os.PathLike[str] | None,
        method: str | None,
        settings: dict[str, Any],
        *,
        seed: int,
        save_every: float,
        read_only: bool,
    ) -> Self:
        """Lock `state_dir`, and restore the state that it holds, if any."""
        folder = None if state_dir is None else Folder(state_dir)
        with ExitStack() as held:
            if folder is not None and not read_only:
                refuse_inside(folder.path, model.folder)
                held.enter_context(folder.lock())
            if folder is not None and (read_only or folder.exists()):
                adapter, seed = _restore(model, folder, method, settings)
            else:
                adapter = model.adapter("auto" if method is None else method, settings, seed)
            kept = None if read_only else folder
            return cls(model, adapter, kept, held.pop_all(), seed=seed, save_every=save_every)

    def __call__(self, inputs: Inputs, *, batch_size: int = 64) -> list[Row]:
        """One row for each image of `inputs`, adapting as it goes."""
        return [row for rows in self.iter_adapt(inputs, batch_size=batch_size) for row in rows]

    def iter_adapt(
        self, inputs: Inputs, *, batch_size: int = 64, compare: bool = False
    ) -> Iterator[list[Row]]:
        """As calling the stream, a batch at a time. `compare` fills `frozen_label` for labelled images."""
        for batch in self.model.batches(inputs, batch_size):
            if self._closed:
                raise AcclimateError("This stream is closed. Open it again with model.stream(...).")
            seen = self.adapter.images
            try:
                rows = self.model.answer(batch, self.adapter.step, compare=compare)
            finally:
                # An adapter undoes a step that fails, and then there is nothing to deliver.
                self._delivering = self.adapter.images != seen
            yield rows
            self._delivering = False
            if time.monotonic() - self._saved_at >= self._save_every:
                self.save()

    def predict(self, inputs: Inputs, *, batch_size: int = 64) -> list[Row]:
        """The rows of the model as it is adapted now. This changes nothing."""
        return [row for rows in self.iter_predict(inputs, batch_size=batch_size) for row in rows]

    def iter_predict(self, inputs: Inputs, *, batch_size: int = 64) -> Iterator[list[Row]]:
        """As `predict`, a batch at a time."""
        for batch in self.model.batches(inputs, batch_size):
            yield self.model.answer(batch, self.adapter.infer)

    def save(self) -> None:
        """Write a new version of the state, if the stream has a folder and has seen images since the last."""
        adapter = self.adapter
        if self._folder is None or adapter.images == self._saved_images:
            return
        card = StreamCard(
            model=_identity(self.model),
            method=adapter.method,
            settings=adapter.settings.model_dump(mode="json"),
            seed=self._seed,
            images=adapter.images,
            events=[event._asdict() for event in adapter.events],
            status=adapter.status(),
        )
        tensors = {"state": adapter.state_dict()}
        self._folder.write(card.kind, card.model_dump(mode="json"), tensors, f"after {card.images} images")
        self._saved_at, self._saved_images = time.monotonic(), adapter.images

    def close(self) -> None:
        """Save, and release the folder."""
        with self._held:
            try:
                self.save()
            finally:
                self._closed, self._folder = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None and self._delivering:
            self._folder = None  # The last rows may be lost, so the last save stands.
        self.close()


def _identity(model: "Model") -> ModelIdentity:
    return ModelIdentity.model_validate(model.card, from_attributes=True)


def _restore(
    model: "Model", folder: Folder, method: str | None, settings: dict[str, Any]
) -> tuple["Adapter[Any]", int]:
    version = folder.current()
    card = StreamCard.read(folder, version)
    theirs, ours = card.model, _identity(model)
    for field, what in (("fingerprint", "weights"), ("head", "head"), ("preprocessing", "preprocessing")):
        if getattr(theirs, field) != getattr(ours, field):
            raise AcclimateError(
                f"The state in '{folder.path}' belongs to another model: '{theirs.name}' and this "
                f"'{ours.name}' differ in their {what}. Use that model, or a new state folder."
            )
    if method not in (None, card.method):
        raise AcclimateError(
            f"The state in '{folder.path}' was made by the method '{card.method}', not '{method}'. "
            "Leave the method out to go on with it, or use a new state folder."
        )
    adapter = model.adapter(card.method, card.settings | settings, card.seed)
    chosen = adapter.settings.model_dump(mode="json")
    for name in settings:
        if chosen[name] != card.settings.get(name):
            raise AcclimateError(
                f"The state in '{folder.path}' was made with {name}={card.settings.get(name)}, not "
                f"{chosen[name]}. Leave that setting out to go on with it, or use a new state folder."
            )
    adapter.load_state_dict(folder.tensors("state", version))
    return adapter, card.seed
