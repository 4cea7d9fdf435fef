"""Fetch a model's files from the Hugging Face hub. Files already in the cache need no network."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from acclimate.errors import AcclimateError
from acclimate.models.origin import HubRevision

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def fetch_config(name: str, revision: str | None) -> tuple[Path, HubRevision]:
    """Return the cache folder that holds the model's config, and the commit that it belongs to."""
    folder = fetch(name, revision, "config.json").parent
    return folder, HubRevision(name=name, revision=folder.name)


def fetch_weights(hub: HubRevision) -> None:
    """Put the model's weights beside its config."""
    fetch(hub.name, hub.revision, *_WEIGHT_FILES)


def fetch(name: str, revision: str | None, *files: str) -> Path:
    """Return the first of `files` that the repository has."""
    try:
        for file in files:
            if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(cached)
        for file in files[:-1]:
            try:
                return Path(hf_hub_download(name, file, revision=revision))
            except EntryNotFoundError:
                continue
        return Path(hf_hub_download(name, files[-1], revision=revision))
    except Exception as error:  # The hub client lets its HTTP library's errors through, and changes library.
        raise AcclimateError(
            f"'{name}' is not a folder, and its {files[0]} is neither in the cache nor to be had from the "
            f"Hugging Face hub ({type(error).__name__}). Check the name and the network, and set HF_TOKEN if "
            "it is private. With no network, make a folder elsewhere with `acclimate init --store-weights`."
        ) from error
