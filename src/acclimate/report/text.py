"""Names as they are safe to show, and counts as they read."""

import re

# Controls, line and paragraph separators, changes of direction, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def counted(count: int, noun: str = "image") -> str:
    """Such as "1 class" or "1,000 images"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def plain(text: object) -> str:
    """`text` with control characters spelt out, so that no file or class name can drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))
