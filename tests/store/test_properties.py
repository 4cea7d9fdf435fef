"""Random sequences of writes, rollbacks, kills and damage, against a plain model of a folder."""

from contextlib import suppress

import pytest
import torch
from disks import restore, snapshot, watching
from hypothesis import given, settings
from hypothesis import strategies as st

from acclimate.errors import AcclimateError
from acclimate.store import Folder, records

ACTIONS = st.tuples(
    st.sampled_from(["write", "write", "keep", "kill", "back", "back to", "damage", "lose the index"]),
    st.integers(0, 40),
)


class Plain:
    """What a folder should hold: each version's parent and value, and the values whose file is damaged."""

    def __init__(self):
        self.versions, self.current, self.damaged = {}, None, set()

    def add(self, value):
        self.versions[len(self.versions) + 1], self.current = (self.current, value), len(self.versions) + 1

    def intact(self, number):
        return self.versions[number][1] not in self.damaged

    def ancestors(self):
        number = self.current
        while number := self.versions[number][0]:
            yield number


def write(folder, value):
    folder.write("stream", {"value": value}, {"state": {"x": torch.tensor(value)}})


def roll_back(folder, plain, candidates, to=None):
    """Whether it went to the first intact candidate. With none, it has to refuse."""
    if (expected := next(filter(plain.intact, candidates), None)) is None:
        with pytest.raises(AcclimateError, match=r"intact|damaged"):
            folder.rollback(to)
        return False
    plain.current = folder.rollback(to)
    assert plain.current == expected
    return True


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(ACTIONS, min_size=3, max_size=9))  # Too few for any version to be thinned out.
def test_a_folder_follows_its_plain_model(tmp_path_factory, actions):
    root, plain = tmp_path_factory.mktemp("folder"), Plain()
    folder = Folder(root)
    for action, number in [("write", 0), *actions]:
        value, version = number % 4, number % max(len(plain.versions), 1) + 1
        if action == "write":
            write(folder, value)
            plain.add(value)
            plain.damaged.discard(value)  # Writing the same tensors mends their file.
        elif action == "keep":
            folder.write("stream", {"value": plain.versions[plain.current][1]}, {}, keep=["state"])
            plain.add(plain.versions[plain.current][1])
        elif action == "kill":
            trees = []
            with watching(root, lambda step, trees=trees: trees.append(snapshot(root))):
                write(folder, value := 100 + number)
            restore(root, trees[number % len(trees)])
            if folder.current() != plain.current:
                plain.add(value)
                plain.damaged.discard(value)
            else:  # A rebuilt index would list a whole version that the kill kept from becoming current.
                (root / f"versions/{len(plain.versions) + 1:06d}.json").unlink(missing_ok=True)
        elif action == "back":
            roll_back(folder, plain, plain.ancestors())
        elif action == "back to":
            roll_back(folder, plain, [version], version)
        elif action == "damage":
            digest = records.read_index(root).entries[version].files["state"]
            (root / f"tensors/{digest}.safetensors").write_bytes(b"damaged")
            plain.damaged.add(plain.versions[version][1])
        else:
            (root / records.INDEX).unlink()
            if not roll_back(folder, plain, reversed(plain.versions)):
                return
        assert folder.current() == plain.current
        for each, (_, held) in plain.versions.items():
            found = None
            with suppress(records.Damaged):
                found = int(folder.tensors("state", each)["x"])
            assert (folder.meta(each)["value"], found) == (held, held if plain.intact(each) else None)
