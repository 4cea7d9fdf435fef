"""Time every feature through Python, the command line and HTTP, beside the work that it can't avoid."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from acclimate.errors import AcclimateError
from acclimate.extras import require

if TYPE_CHECKING:
    from acclimate.bench.speed.timer import Timer

_SERVER = ("fastapi", "server")
# Each case is the function of that name in a module, and needs these (package, extra) pairs.
CASES = {
    "script": ("comparison", ()),
    "upkeep": ("answering", (("onnxruntime", "export"),)),
    "photos": ("answering", (_SERVER,)),
    "large": ("answering", (_SERVER,)),
    "small": ("answering", (_SERVER,)),
    "convnext": ("answering", (_SERVER,)),
    "vit": ("answering", (_SERVER, ("transformers", "transformers"))),
    "video": ("answering", (_SERVER, ("av", "video"))),
    "classes": ("training", (_SERVER,)),
    "tasks": ("training", ()),
    "sites": ("training", (_SERVER,)),
}


def check(cases: Sequence[str]) -> None:
    """Refuse now a case that could not run."""
    for name in cases:
        if name not in CASES:
            raise AcclimateError(f"There is no case {name!r}. Choose from {', '.join(CASES)}.")
        for package, extra in CASES[name][1]:
            require(package, extra=extra, purpose=f"The case '{name}'")


def run(name: str, timer: "Timer") -> None:
    """Add the case's rows to `timer`."""
    getattr(import_module(f"{__name__}.{CASES[name][0]}"), name)(timer)
