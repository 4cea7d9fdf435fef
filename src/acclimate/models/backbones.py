"""Pretrained networks without their classifiers, as encoders to learn classes on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models import from_timm, from_transformers, hub
from acclimate.models.origin import Architecture, HubRevision, Source

HEADLESS = "acclimate_headless"  # marks a transformers config that is built without its classifier


def read(folder: Path, config: dict[str, Any], revision: HubRevision | None) -> Source:
    """Load the timm or transformers model in `folder`, whose config.json holds `config`."""
    if "model_type" in config:
        from_transformers.require_library()
    if revision:
        if "model_type" in config and "pretrained_cfg" not in config:
            hub.fetch(revision.name, revision.revision, "preprocessor_config.json")
        hub.fetch_weights(revision)
    if "model_type" in config:
        described = Architecture(
            library="transformers", name=config["model_type"], config=config | {HEADLESS: True}
        )
        module = load_transformers(described, folder, what=revision.name if revision else str(folder))
        return Source(module, described, None, from_transformers.preprocessing(folder, config), revision)
    source = from_timm.read(folder, config, revision)
    network: Any = source.module
    network.reset_classifier(0)
    built = source.architecture.config
    headless = built | {"arguments": built["arguments"] | {"num_classes": 0}}
    return replace(
        source, architecture=source.architecture.model_copy(update={"config": headless}), names=None
    )


def load_transformers(
    described: Architecture, weights: Path | Mapping[str, Tensor], *, what: str
) -> nn.Module:
    """Build the encoder of a transformers image model, and load a folder's weights or the given ones."""
    with from_transformers.quiet() as transformers:
        config = from_transformers.read_config(transformers, described, what)
        try:
            module, report = transformers.MODEL_MAPPING[type(config)].from_pretrained(
                weights if isinstance(weights, Path) else None,
                state_dict=None if isinstance(weights, Path) else dict(weights),
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
            )
        except (OSError, RuntimeError, SafetensorError) as error:
            raise AcclimateError(
                f"transformers can't load '{what}': {str(error).splitlines()[0]} Check its weights file."
            ) from error
    missing = set(report["missing_keys"])
    # A classifier's checkpoint leaves the pooling layer out, and a random one would differ at each load.
    if any(key.startswith("pooler.") for key in missing):
        module.pooler = None
    if missing := {key for key in missing if not key.startswith("pooler.")}:
        raise AcclimateError(f"'{what}' lacks weights, such as {min(missing)}. Name another backbone.")
    return module
