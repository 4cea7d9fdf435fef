"""What a site's card says beyond any model's, and how sites train. Reading either needs no torch."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from acclimate.errors import AcclimateError

BACKBONE = "hf-hub:timm/vit_base_patch16_clip_224.openai"
TOKENS = 16
ROUNDS = 4
STEPS = 5
PERSONAL_STEPS = 20
LR = 0.002
ADDRESS = "127.0.0.1:9443"
DEADLINE = 600.0
WAIT = 3600.0

MAX_TOKENS = 64
MAX_CLASSES = 20_000
MAX_IMAGES = 1_000_000
MAX_STEPS = 10_000
MAX_ROUNDS = 100_000
MAX_SITES = 500


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Terms(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True):
    """What all the sites of a federation have in common. `classes` is a digest of the sorted names."""

    backbone: str
    classes: str
    shape: tuple[int, int]
    reach: float = Field(gt=0)  # the greatest length of a prompt's token

    def difference(self, ours: "Terms") -> str | None:
        """How these terms depart from `ours`."""
        if self.backbone != ours.backbone or self.reach != ours.reach:
            return f"another backbone ({self.backbone[:12]}, not {ours.backbone[:12]})"
        if self.classes != ours.classes:
            return "other classes"
        return None if self.shape == ours.shape else f"a prompt of shape {self.shape}, not {ours.shape}"


class Recipe(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True):
    """One spell of training."""

    steps: int = Field(ge=1, le=MAX_STEPS)
    lr: float = Field(gt=0, le=1)

    @classmethod
    def of(cls, steps: Any, lr: Any) -> Self:
        try:
            return cls(steps=steps, lr=lr)
        except ValidationError:
            raise AcclimateError(
                f"Training can't take {steps!r:.20} steps at the rate {lr!r:.20}. "
                f"Use 1 to {MAX_STEPS:,} steps, and a rate above 0 and up to 1."
            ) from None


class SiteRecord(BaseModel, frozen=True, defer_build=True):
    """How far a site has come."""

    lineage: str
    terms: Terms
    towers: dict[str, str]  # the fingerprints of the image tower and the text tower
    salt: str  # makes the name under which its updates go out its own
    round: int = 0
    personal_round: int | None = None  # the round whose global prompt the local one started from
    personal_images: int = 0

    def facts(self) -> list[tuple[str, str]]:
        """The lines that `info` shows."""
        shared = f"{self.terms.shape[0]} tokens, from round {self.round}"
        personal = f"tuned on {self.personal_images:,} images, after round {self.personal_round}"
        return [
            ("Round", str(self.round)),
            ("Global prompt", shared if self.round else "none yet, so the zero-shot one"),
            ("Local prompt", "none yet, so the global one" if self.personal_round is None else personal),
        ]
