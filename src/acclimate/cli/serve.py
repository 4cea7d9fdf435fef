"""`acclimate serve`."""


def serve() -> None:
    """Serve a model over HTTP."""
