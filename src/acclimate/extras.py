"""Name a missing extra, with the command that installs it."""

from importlib.util import find_spec

from acclimate.errors import AcclimateError


def require(module: str, *, extra: str, purpose: str) -> None:
    """Refuse to go on unless `module` is installed."""
    if find_spec(module) is None:
        raise AcclimateError(
            f"{purpose} needs the '{extra}' extra. "
            f'In your clone of Acclimate, run: pip install ".[{extra}]"'
        )
