"""What a learnt model's card says beyond any model's. Reading it needs no torch."""

from typing import Any, Literal

from pydantic import BaseModel

from acclimate.errors import AcclimateError

DEFAULT_BACKBONE = "timm/vit_base_patch16_224.augreg_in21k"
MAX_IMAGES = 200_000


def too_many() -> AcclimateError:
    """The refusal of a task past `MAX_IMAGES`."""
    return AcclimateError(f"One task can have {MAX_IMAGES:,} images at most. Learn these in several parts.")


class Learnt(BaseModel, frozen=True, defer_build=True):
    """`ids` and `images` have an entry for each class of the card."""

    method: Literal["auto", "god"]
    settings: dict[str, Any]
    lineage: str
    ids: list[int]
    next_id: int
    images: list[int]
    # The classes that the user's own classifier answers for. A bare backbone has none.
    own_ids: list[int] = []
    threshold: float | None = None
    tasks: int = 0
    files: list[str] = []  # the tensor files that hold the method's state

    @property
    def plain(self) -> bool:
        """Whether the classes are still exactly those of the user's own classifier."""
        return self.ids == self.own_ids

    def facts(self) -> list[tuple[str, str]]:
        """The lines that `info` shows."""
        unknown = "never" if self.threshold is None else f"above a score of {self.threshold:.4g}"
        learnt = (
            f"{sum(self.images):,} images in {self.tasks} task{'s' * (self.tasks != 1)}, by {self.method}"
        )
        return [("Learnt", learnt), ("Unknown", unknown)]
