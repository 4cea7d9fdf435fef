"""Where a network came from, in terms that can be stored and used to build it again."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import BaseModel

if TYPE_CHECKING:
    from torch import nn


class Architecture(BaseModel, frozen=True, extra="forbid"):
    """A network without its weights."""

    library: Literal["timm", "transformers", "torchvision", "factory", "open_clip"]
    name: str
    config: dict[str, Any] = {}


class HubRevision(BaseModel, frozen=True, extra="forbid"):
    """One commit of a repository on the Hugging Face hub."""

    name: str
    revision: str


class Names(NamedTuple):
    """Class names in the head's order, and other spellings that mean one of them."""

    classes: list[str]
    aliases: dict[str, str]


@dataclass(frozen=True)
class Source:
    """A network with its weights, and whatever its makers stated about it. Nothing here is a guess."""

    module: "nn.Module"
    architecture: Architecture
    names: Names | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    hub: HubRevision | None = None
