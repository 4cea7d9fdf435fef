"""Made-up classes of images, and a tiny ViT, for the tests of learning."""

import json

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 4, "num_heads": 2}


def tiny_vit(**changes):
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, **VIT | changes)
    for name, value in vit.named_parameters():
        if "qkv" in name or "attn.proj.weight" in name:
            torch.nn.init.normal_(value, std=0.1)  # so that attention is not uniform, and biases count
    return vit.eval()


def save_vit(path):
    stated = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": VIT}
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": stated}))
    save_file(tiny_vit().state_dict(), path / "model.safetensors")
    return path


def pictures(name, count, seed=0):
    """Images of one class: a pattern of its own, and some variation."""
    pattern = np.random.default_rng(list(name.encode())).uniform(30, 225, (2, 2, 3))
    random = np.random.default_rng([seed, *name.encode()])
    blocks = pattern.repeat(2, 0).repeat(2, 1) + random.normal(0, 12, (count, 4, 4, 3))
    return [Image.fromarray(each).resize((32, 32)) for each in blocks.clip(0, 255).astype(np.uint8)]


def save_classes(root, seed=0, **counts):
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for number, picture in enumerate(pictures(name, count, seed)):
            picture.save(root / name / f"{seed}-{number}.png")
    return root
