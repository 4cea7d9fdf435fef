"""Image embeddings kept for later rounds: in the user's own cache, never in a site's folder."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from acclimate.api.sites.backbone import Backbone
from acclimate.errors import AcclimateError

MAX_EMBEDDINGS = 250_000

_SCHEMA = """
CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, used REAL, feature BLOB);
CREATE INDEX IF NOT EXISTS by_use ON embeddings (used);
"""
_TRIM = """
DELETE FROM embeddings WHERE rowid IN (SELECT rowid FROM embeddings ORDER BY used DESC LIMIT -1 OFFSET ?)
"""


def cache_file() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "acclimate/sites/embeddings.db"


def cache_key(backbone: str, pixels: bytes) -> bytes:
    """Of a backbone's fingerprint and an image's digest. With no path in it, an edited file is new."""
    return hashlib.sha256(backbone.encode() + pixels).digest()


class Embedder:
    """Turns preprocessed images into unit features, and runs the image tower only on those that are new."""

    def __init__(self, backbone: Backbone, database: sqlite3.Connection | None) -> None:
        self._backbone, self._database = backbone, database
        self._fingerprint = backbone.fingerprint
        self.computed = 0

    def __call__(self, images: Tensor) -> Tensor:
        """(N, D), on the CPU, for (N, C, H, W) with N of 1 or more."""
        if self._database is None:
            return self._compute(images)
        digests = (hashlib.sha256(image.contiguous().numpy().data).digest() for image in images)
        keys = [cache_key(self._fingerprint, each) for each in digests]
        look_up = "SELECT feature FROM embeddings WHERE key = ?"
        found = {key: row[0] for key in keys for row in self._database.execute(look_up, [key]).fetchall()}
        if new := {key: position for position, key in enumerate(keys) if key not in found}:
            features = self._compute(images[list(new.values())]).numpy()
            found |= {key: feature.tobytes() for key, feature in zip(new, features, strict=True)}
        with self._database:
            rows = [(key, time.time(), feature) for key, feature in found.items()]
            self._database.executemany("REPLACE INTO embeddings VALUES (?, ?, ?)", rows)
        return torch.from_numpy(np.stack([np.frombuffer(found[key], np.float32) for key in keys]))

    def _compute(self, images: Tensor) -> Tensor:
        self.computed += len(images)
        return self._backbone.image.embed(images).cpu()


@contextmanager
def embedding(backbone: Backbone, *, cache: bool) -> Iterator[Embedder]:
    """An embedder. At the end, the cache drops what was used longest ago, down to its limit."""
    if not cache:
        yield Embedder(backbone, None)
        return
    file = cache_file()
    try:
        with closing(_open(file)) as database:
            try:
                yield Embedder(backbone, database)
            finally:
                with database:
                    database.execute(_TRIM, [MAX_EMBEDDINGS])
    except sqlite3.Error as error:
        raise _unusable(file, error) from error


def _open(file: Path) -> sqlite3.Connection:
    try:
        # Embeddings tell much of their images, so only the user may read them.
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(mode=0o600)
    except OSError as error:
        raise _unusable(file, error) from error
    database = sqlite3.connect(file, timeout=60)
    database.executescript(_SCHEMA)
    return database


def _unusable(file: Path, error: Exception) -> AcclimateError:
    return AcclimateError(
        f"The cache of embeddings, '{file}', can't be used ({error}). Delete it, set XDG_CACHE_HOME to a "
        "folder that you can write to, or pass --no-cache."
    )
