"""Awkward names, things that bear them, and a check that nothing is written where it shouldn't be."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from things import pictures

MARKUP = ["<script>x<", '"><img src=x>', "[bold]x", "[", "$x^$", "{{7}}", "%d %s", "猫"]
FORMULAS = ["=1+1", "@x", "-x", "+x", " =x", "a;=1+1;b", 'a",=1+1']
CONTROLS = ["a\n=1+1", "a\r=1+1", "\t=x", "\x1b[2Jx", "\x9b2Jx", "\u202ex"]
PLACES = ["a\\b", "a\\..\\..\\x", "C:x", "CON", "nul", "x" * 240, "猫" * 80]


@pytest.fixture(scope="package")
def file_names(tmp_path_factory):
    """Those that this file system takes."""
    folder, taken = tmp_path_factory.mktemp("names"), []
    for name in [*MARKUP, *FORMULAS, *CONTROLS, *PLACES, os.fsdecode(b"caf\xe9")]:
        try:
            (folder / name).mkdir()
        except OSError:
            continue
        taken.append(name)
    return taken


@pytest.fixture
def class_names(tmp_path):
    """A config may hold any text."""
    return [*MARKUP, *FORMULAS, *CONTROLS, *PLACES, "[/]", "</td><script>", "..", "../x", f"{tmp_path}/abs"]


@pytest.fixture
def save_picture():
    def save(path, kind="ant", seed=0):
        path.parent.mkdir(parents=True, exist_ok=True)
        pictures(kind, 1, seed)[0].save(path, "PNG")
        return path

    return save


@pytest.fixture
def only_into(cli, tmp_path, monkeypatch):
    """Inside `with only_into("out")`, nothing else is made or changed, here or in the two folders above."""
    (tmp_path / "above" / "here").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "above" / "here")

    def others(allowed):
        paths = (path for path in tmp_path.rglob("*") if not any(map(path.is_relative_to, allowed)))
        return {path: path.is_file() and path.read_bytes() for path in paths}

    @contextmanager
    def check(*names):
        allowed = [Path.cwd() / name for name in names]
        before = others(allowed)
        yield
        assert others(allowed) == before

    return check
