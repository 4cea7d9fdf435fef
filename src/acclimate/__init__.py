"""Keeps a deployed vision model accurate while its images, classes and sites change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from acclimate.errors import AcclimateError

if TYPE_CHECKING:
    from acclimate.api.adapters import adapt
    from acclimate.api.creation import init
    from acclimate.api.learning.learner import Learner
    from acclimate.api.loading import load
    from acclimate.api.sites.site import Site

__version__ = "0.1.0"
__all__ = ["AcclimateError", "Learner", "Site", "__version__", "adapt", "init", "load"]

# Importing torch takes seconds, so it waits until one of these is used.
_HOMES = {
    "adapt": "adapters",
    "init": "creation",
    "load": "loading",
    "Learner": "learning.learner",
    "Site": "sites.site",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'acclimate' has no attribute {name!r}")
    return getattr(import_module(f"acclimate.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
