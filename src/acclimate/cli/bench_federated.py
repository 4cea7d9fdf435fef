"""`acclimate bench federated`."""


def federated() -> None:
    """Compare prompts and methods at simulated sites."""
