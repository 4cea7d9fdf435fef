"""Tell what a user's name for a model refers to, and load it."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torchvision
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models import backbones, from_timm, from_transformers, hub
from acclimate.models.checkpoint import load_weights, match_keys
from acclimate.models.factory import Factory
from acclimate.models.origin import Architecture, HubRevision, Source
from acclimate.models.weights import fingerprint

_LIBRARY = re.compile(r"(?:(timm):|(torchvision)(?:\.models)?(?:\.segmentation)?[:/.])([\w.]+)")
_HUB_NAME = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/[\w.-]+)(?:@([\w.-]+))?")


def is_factory(name: str) -> bool:
    """Whether `name` is written as module:function."""
    others = _LIBRARY.fullmatch(name) or _HUB_NAME.fullmatch(name) or name.startswith("local-dir:")
    return ":" in name and name.rpartition(":")[2].isidentifier() and not others and not Path(name).exists()


def open_pretrained(name: str, *, backbone: bool = False) -> Source:
    """Load a timm or transformers model by hub name or folder. Its config says which it is.

    With `backbone`, the model needs no classifier, and loses the one that it has.
    """
    folder, revision = _locate(name)
    config = _read_config(folder)
    if backbone:
        return backbones.read(folder, config, revision)
    # Refusals come before the large download.
    if "model_type" not in config:
        from_timm.check(config, revision, name)
        if revision:
            hub.fetch_weights(revision)
        return from_timm.read(folder, config, revision)
    from_transformers.check(config, name)
    if revision:
        if "pretrained_cfg" not in config:
            hub.fetch(revision.name, revision.revision, "preprocessor_config.json")
        hub.fetch_weights(revision)
    return from_transformers.read(folder, config, revision)


def open_checkpoint(name: str, state: Mapping[str, Tensor], size: tuple[int, int] | None) -> Source:
    """Load `state` into the architecture that `name` refers to.

    Whatever a config says of classes and normalisation belongs to other weights, and is left out.
    """
    if library := _LIBRARY.fullmatch(name):
        described = from_timm.bare(library[3], size) if library[1] else _torchvision(library[3])
    elif not Path(name).exists() and (candidates := _bare_architectures(name, size)):
        described = max(candidates, key=lambda each: _overlap(each, state))
    else:
        config = _read_config(_locate(name)[0])
        if "model_type" in config:
            described = from_transformers.architecture(config, name)
            biases = [
                bias
                for key, bias in state.items()
                if re.search(r"(classifier\b.*|head\.head\.4\.)bias$", key)
            ]
            described = from_transformers.with_outputs(described, len(biases[-1])) if biases else described
        else:
            described = from_timm.architecture(config)
    return Source(rebuild(described, state), described)


def open_factory(factory: Factory, state: Mapping[str, Tensor] | None) -> Source:
    """Build the user's network. Without `state`, the factory has to load the weights itself."""
    module = factory.build()
    if state is not None:
        load_weights(module, state, what=factory.name)
    elif fingerprint(module) != fingerprint(factory.build()):
        raise AcclimateError(f"{factory.name} returns random weights. Give the trained ones with --weights.")
    return Source(module, Architecture(library="factory", name=factory.name))


def rebuild(described: Architecture, state: Mapping[str, Tensor]) -> nn.Module:
    """Build a library's architecture, and load `state` into it."""
    if described.library == "transformers":
        load = (
            backbones.load_transformers
            if described.config.get(backbones.HEADLESS)
            else from_transformers.load
        )
        return load(described, state, what=described.name)
    module = _build(described, state)
    # torchvision sets this flag only for its pretrained weights, and a checkpoint doesn't record it.
    if hasattr(module, "transform_input"):
        raise AcclimateError(
            f"The weights of torchvision's {described.name} don't say whether it was trained with "
            "transform_input. Give `acclimate init` a module:factory that builds it as it was trained."
        )
    load_weights(module, state, what=f"{described.library}'s {described.name}")
    return module


def _build(described: Architecture, state: Mapping[str, Tensor]) -> nn.Module:
    if described.library == "timm":
        return from_timm.build(described)
    name, options = _torchvision(described.name).name, {}
    if name in torchvision.models.list_models(torchvision.models.segmentation):
        # Left to themselves, these download a backbone.
        options = {"weights_backbone": None, "aux_loss": any("aux_classifier." in key for key in state)}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return torchvision.models.get_model(name, weights=None, **options)


def _torchvision_names() -> list[str]:
    families = torchvision.models, torchvision.models.segmentation
    return [name for family in families for name in torchvision.models.list_models(family)]


def _torchvision(name: str) -> Architecture:
    if name not in (known := _torchvision_names()):
        raise AcclimateError(
            f"torchvision has no classifier or segmenter '{name}'. It has: {', '.join(known)}."
        )
    return Architecture(library="torchvision", name=name)


def _bare_architectures(name: str, size: tuple[int, int] | None) -> list[Architecture]:
    found = [from_timm.bare(name, size)] if "/" not in name and timm.is_model(name) else []
    if name in _torchvision_names():
        found.append(_torchvision(name))
    return found


def _overlap(described: Architecture, state: Mapping[str, Tensor]) -> int:
    module = _build(described, state)
    return len(match_keys(module, state).keys() & module.state_dict().keys())


def _locate(name: str) -> tuple[Path, HubRevision | None]:
    """The folder that holds the model's config, and its commit if it is on the hub."""
    path = Path(name.removeprefix("local-dir:"))
    if path.is_dir():
        return path, None
    if path.exists():
        raise AcclimateError(
            f"'{name}' is a file, and a checkpoint doesn't say which network it belongs to. Make a model "
            f"folder of it with: acclimate init ARCHITECTURE MODEL --weights '{name}'"
        )
    library = _LIBRARY.fullmatch(name)
    if is_factory(name) or (library and library[2]):
        raise AcclimateError(
            f"'{name}' is an architecture without weights. "
            f"Make a model folder with: acclimate init {name} MODEL --weights FILE"
        )
    if remote := _HUB_NAME.fullmatch(name):
        return hub.fetch_config(remote[1], remote[2])
    short = library[3] if library else name
    if "/" not in short and (listed := from_timm.hub_name(short)):
        return hub.fetch_config(listed, None)
    raise AcclimateError(
        f"There is no model '{name}'. Give an existing folder, or a hub name such as timm/resnet18.tv_in1k."
    )


def _read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    if not file.is_file():
        raise AcclimateError(
            f"'{folder}' is no model: it has no config.json, and Acclimate didn't write it. "
            "Give a timm or transformers folder, or make a model folder with `acclimate init`."
        )
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise AcclimateError(f"'{file}' is not valid JSON ({error}). Restore it from a copy.") from error
    if not isinstance(config, dict) or not config.keys() & {"model_type", "architecture"}:
        raise AcclimateError(
            f"'{file}' is neither timm's nor transformers'. Make a model folder with `acclimate init`."
        )
    return config
