"""Counts the results that this process has put in place, so that a failure can say whether there were any."""

_count = 0


def note() -> None:
    """Record that a version, a file or a row has become visible to the user."""
    global _count
    _count += 1


def count() -> int:
    """A number that differs once anything more has been noted."""
    return _count
