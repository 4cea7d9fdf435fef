"""Where blocking work runs.

Every step runs on one thread, since torch spreads a step over all cores, and the streams share a network
that takes hooks while it runs. Other work gets a thread that ends with it: OpenMP keeps a team for each
living thread that has used torch, and slows every team once they outnumber the cores.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Engine:
    """The thread that runs the model, first come first served."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "acclimate-engine")

    async def __call__(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def close(self) -> None:
        self._thread.shutdown()


async def aside(work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` on a thread of its own."""
    thread = ThreadPoolExecutor(1, "acclimate-aside")
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)
    finally:
        thread.shutdown(wait=False)
