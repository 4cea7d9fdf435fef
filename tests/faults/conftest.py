"""Commands that are cheap to run hundreds of times, on copies of the stored folders."""

import functools
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from stored.make import FACTORY

V1 = Path(__file__).parents[1] / "stored/v1"


@pytest.fixture(scope="package", autouse=True)
def one_tokenizer():
    """Building CLIP's vocabulary would take most of the time."""
    import open_clip

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(open_clip, "SimpleTokenizer", functools.cache(open_clip.SimpleTokenizer))
        yield


@pytest.fixture(scope="package")
def given(tmp_path_factory, make_timm_folder):
    """What commands only read: the stored folders, and networks to start from."""
    from safetensors.torch import save_file
    from things import save_vit

    from acclimate.store import Folder

    root = shutil.copytree(V1, tmp_path_factory.mktemp("faults") / "given")
    make_timm_folder(root / "cnn")
    save_vit(root / "vit")
    save_file(Folder(root / "segmenter").tensors("weights"), root / "segmenter.safetensors")
    site = Folder(root / "site")
    (root / "clip").mkdir()
    image = {f"visual.{name}": value for name, value in site.tensors("image").items()}
    save_file(image | site.tensors("text"), root / "clip/open_clip_model.safetensors")
    (root / "clip/open_clip_config.json").write_text(
        json.dumps({"model_cfg": site.meta()["architecture"]["config"]})
    )
    (root / "classes.txt").write_text("ant\nbee\ncat\n")
    return root


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The working folder. The user's cache and configuration lie in it too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture(scope="package")
def command():
    from typer.main import get_command

    from acclimate.cli import app

    return get_command(app)


@pytest.fixture
def run(command, root, given, capfd):
    """`run(line)` is a command's exit status and standard error. In `line`, @ stands for `given`."""

    def run(line, status=None):
        words = [
            FACTORY if word == "FACTORY" else word.replace("@/", f"{given}{os.sep}")
            for word in shlex.split(line)
        ]
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            command.main(words, "acclimate")
        said = capfd.readouterr().err
        assert status in (None, ended.value.code), said
        assert "Traceback" not in said
        if ended.value.code in (2, 3):
            assert said.count("Error: ") == 1 and said.splitlines()[-1].startswith("Error: "), said
        return ended.value.code, said

    return run


@pytest.fixture
def take(root, given):
    """`take(name=source)` copies from `given` into the working folder."""

    def take(**sources):
        for name, source in sources.items():
            (shutil.copytree if (given / source).is_dir() else shutil.copy)(given / source, root / name)

    return take
