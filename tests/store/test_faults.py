import errno
import itertools
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acclimate.errors import AcclimateError
from acclimate.store import Folder, atomic, atomic_write, history, records


def save(path, step):
    return Folder(path).write("stream", {"step": step}, {"state": {"x": torch.tensor(step)}})


def step_of(path):
    """The step that a folder opens at, having checked that it is whole; 0 if it holds nothing."""
    folder = Folder(path)
    if not folder.exists():
        return 0
    for version in folder.versions():
        assert folder.tensors("state", version.number)["x"] == folder.meta(version.number)["step"]
    return folder.meta()["step"]


def files(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())


def prepared(path, steps):
    path.mkdir()
    for step in range(1, steps + 1):
        save(path, step)
    return path


def before_each_change(patch, hook):
    """Call `hook` ahead of every operation that changes the disk."""
    targets = [(atomic, "_open"), (os, "fsync"), (Path, "replace"), (Path, "mkdir"), (Path, "unlink")]
    for owner, name in targets:
        real = getattr(owner, name)

        def hooked(*args, real=real, **options):
            hook()
            return real(*args, **options)

        patch.setattr(owner, name, hooked)


@pytest.fixture
def thin_early(monkeypatch):
    monkeypatch.setattr(history, "RECENT", 1)
    monkeypatch.setattr(history, "PERIODS", ())


@pytest.mark.parametrize("old", [0, 1, 3])
def test_a_kill_at_any_moment_leaves_the_old_version_or_the_new(tmp_path, thin_early, old):
    path, copies = prepared(tmp_path / "live", old), []
    with pytest.MonkeyPatch.context() as patch:
        # A copy made in mid-write is what a kill at that moment would leave.
        before_each_change(patch, lambda: copies.append(shutil.copytree(path, tmp_path / str(len(copies)))))
        save(path, old + 1)
    steps = [step_of(copy) for copy in copies]
    assert steps == sorted(steps)
    assert set(steps) == {old, old + 1}
    for copy in copies:
        save(copy, 9)
        assert step_of(copy) == 9
        assert len(files(copy)) == 2 + 2 * len(Folder(copy).versions())


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(("old", "new"), [(0, 1), (3, 4), (3, 2)])
def test_each_write_fails_in_turn(tmp_path, thin_early, fault, old, new):
    original, failures = prepared(tmp_path / "original", old), 0
    for at in itertools.count():
        path, calls = shutil.copytree(original, tmp_path / str(at)), itertools.count()

        def fail(calls=calls, at=at):
            if next(calls) == at:
                raise fault

        with pytest.MonkeyPatch.context() as patch:
            before_each_change(patch, fail)
            try:
                save(path, new) if new > old else Folder(path).rollback()
            except (AcclimateError, KeyboardInterrupt) as error:
                failures += 1
                assert error is fault or "Free some space" in str(error)
            else:
                assert step_of(path) == new
        assert step_of(path) in (old, new)
        if step_of(path) == old:
            assert files(path) == files(original)
        save(path, 9)
        if next(calls) <= at:
            break
    assert failures >= 4


@pytest.fixture(scope="module")
def two_versions(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("damage") / "folder", 2)


def current_files(path):
    entry = records.read_index(path).entries[2]
    return [
        path / "acclimate.json",
        path / entry.manifest,
        path / f"tensors/{entry.files['state']}.safetensors",
    ]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(which=st.integers(0, 2), at=st.integers(0, 2000), bit=st.integers(0, 7))
def test_a_flipped_bit_is_noticed(two_versions, which, at, bit):
    file = current_files(two_versions)[which]
    intact = file.read_bytes()
    damaged = bytearray(intact)
    damaged[at % len(intact)] ^= 1 << bit
    file.write_bytes(damaged)
    try:
        assert Folder(two_versions).exists()
        with pytest.raises(AcclimateError, match=r"rollback|Upgrade"):
            step_of(two_versions)
    finally:
        file.write_bytes(intact)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"")])
@pytest.mark.parametrize(("which", "recovered"), [(0, 2), (1, 1), (2, 1)])
def test_rollback_recovers_from_damage(two_versions, tmp_path, damage, which, recovered):
    folder = Folder(shutil.copytree(two_versions, tmp_path / "copy"))
    file = current_files(folder.path)[which]
    damage(file)
    with pytest.raises(AcclimateError, match=f"damaged: .*{file.name}.*rollback"):
        folder.verify()
    assert folder.rollback() == recovered == folder.tensors("state")["x"]
    if recovered == 1:
        with pytest.raises(AcclimateError, match=r"Version 2 .* damaged"):
            folder.rollback(2)
    assert save(folder.path, 2) == 3
    assert folder.tensors("state")["x"] == 2


def test_a_newer_format_is_neither_read_nor_changed(tmp_path):
    save(tmp_path, 1), save(tmp_path, 2)
    index = tmp_path / "acclimate.json"
    newer = json.dumps({**json.loads(index.read_text()), "format_version": 2})
    index.write_text(newer)
    for action in (Folder(tmp_path).meta, Folder(tmp_path).rollback, lambda: save(tmp_path, 3)):
        with pytest.raises(AcclimateError, match=r"format version 2.*Install a newer"):
            action()
    assert index.read_text() == newer


def test_a_stored_name_cannot_lead_out_of_the_folder(tmp_path):
    save(tmp_path, 1)
    index = records.read_index(tmp_path)
    entry = replace(index.entries[1], files={"state": "../../outside"})
    records.write_index(tmp_path, replace(index, entries={1: entry}))
    with pytest.raises(AcclimateError, match="invalid fields"):
        Folder(tmp_path).tensors("state")


def test_other_line_ends_do_no_harm(tmp_path):
    save(tmp_path, 1)
    for file in tmp_path.rglob("*.json"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert step_of(tmp_path) == 1


def test_atomic_write_replaces_only_on_success(tmp_path):
    path = tmp_path / "new/report.html"
    with atomic_write(path, "w") as file:
        file.write("é\n")
        assert not path.exists()
    with pytest.raises(AcclimateError, match=r"report\.html: No space"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (path.read_bytes(), files(tmp_path)) == ("é\n".encode(), ["new/report.html"])


def test_atomic_write_keeps_links_rights_and_pipes(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for name in ("link", "pipe"):
            with atomic_write(tmp_path / name) as file:
                file.write(b"new")
        assert reader.read() == (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
