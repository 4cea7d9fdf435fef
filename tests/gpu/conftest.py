"""Each test that takes `gpu` runs on CUDA where there is one, and otherwise on the stand-in."""

import json

import open_clip
import pytest
import stand_in
import torch
from safetensors.torch import save_file
from things import save_classes, save_vit

import acclimate
from acclimate.bench.gpu import SMALL
from acclimate.models.precision import VARIABLE

_CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"))


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setenv(VARIABLE, "float32")


@pytest.fixture
def standing_in():
    if torch.cuda.is_available():
        pytest.skip("the stand-in and CUDA can't share a process")
    with stand_in.running() as device:
        yield device


@pytest.fixture(params=["stand-in", _CUDA])
def gpu(request):
    """A device that is not the CPU, and computes in true float32."""
    if request.param == "stand-in":
        yield request.getfixturevalue("standing_in")
    else:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield torch.device("cuda", 0)


@pytest.fixture(params=["cpu", _CUDA])
def mixing(request):
    """A device that has bfloat16."""
    return torch.device(request.param)


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    """A tiny vit/, labelled images in first/ and later/, and a site/ that has not trained."""
    root = tmp_path_factory.mktemp("gpu")
    save_vit(root / "vit")
    save_classes(root / "first", ant=18, bee=18, cat=18)
    save_classes(root / "later", dog=10, eel=10)
    save_classes(root / "few", 1, ant=2, bee=2, cat=2)
    torch.manual_seed(0)
    (root / "clip").mkdir()
    (root / "clip/open_clip_config.json").write_text(json.dumps({"model_cfg": SMALL.clip[1]}))
    save_file(open_clip.CLIP(**SMALL.clip[1]).state_dict(), root / "clip/open_clip_model.safetensors")
    tokenizer = open_clip.SimpleTokenizer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(open_clip, "SimpleTokenizer", lambda: tokenizer)  # Building it takes long.
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        acclimate.Site.create(root / "site", ["ant", "bee", "cat"], backbone=root / "clip", device="cpu")
        yield root
