"""The fifteen corruptions of Hendrycks and Dietterich (2019), generated with ImageNet-C's constants."""

import numpy as np
from numpy.typing import NDArray

from acclimate.errors import AcclimateError
from acclimate.extras import require

# In the order of the standard continual stream.
CORRUPTIONS = (
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "defocus_blur",
    "glass_blur",
    "motion_blur",
    "zoom_blur",
    "snow",
    "frost",
    "fog",
    "brightness",
    "contrast",
    "elastic_transform",
    "pixelate",
    "jpeg_compression",
)
SEVERITIES = (1, 2, 3, 4, 5)

_MIN_SIDE = 32
_OWN_GENERATOR = ("impulse_noise", "glass_blur")


def require_corruptions() -> None:
    """Refuse to go on without the library that generates them."""
    require("imagecorruptions", extra="bench", purpose="Generating corruptions")


def check_can_corrupt(size: tuple[int, int]) -> None:
    """Refuse now if images of this (height, width) can't be corrupted here."""
    require_corruptions()
    if min(size) < _MIN_SIDE:
        raise AcclimateError(
            f"Corruptions need images of {_MIN_SIDE} px or more, and this model takes {size[0]}×{size[1]}. "
            "Give a folder with one sub-folder for each domain."
        )


def corrupt(pixels: NDArray[np.uint8], name: str, severity: int, seed: int) -> NDArray[np.uint8]:
    """Corrupt one (H, W, C) image. The same seed gives the same result."""
    import imagecorruptions

    # The library draws from NumPy's global generator, which belongs to the caller.
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        options = {"seed": seed} if name in _OWN_GENERATOR else {}
        result = imagecorruptions.corrupt(pixels, severity=severity, corruption_name=name, **options)
    finally:
        np.random.set_state(state)
    return result if pixels.shape[2] == 3 else result.mean(2, keepdims=True).round().astype(np.uint8)
