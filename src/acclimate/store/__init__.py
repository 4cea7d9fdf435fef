"""Folders of JSON and safetensors that keep their versions and survive a power cut."""

from acclimate.store.atomic import atomic_write
from acclimate.store.folder import Folder
from acclimate.store.records import FORMAT_VERSION, Version

__all__ = ["FORMAT_VERSION", "Folder", "Version", "atomic_write"]
