"""`acclimate export`."""


def export() -> None:
    """Write a model as one ONNX file."""
