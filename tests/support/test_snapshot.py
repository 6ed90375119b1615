"""A snapshot notices every change to its dicts, by their versions or by their contents."""

import pytest

from fast_transformers._support.snapshot import Snapshot


class Owner:
    def __init__(self):
        self.first, self.last = 1, 2


def rename(owner):
    owner.other = owner.last
    del owner.last


@pytest.mark.parametrize("by_version", sorted({False, Snapshot._by_version}))
@pytest.mark.parametrize(
    "change",
    [lambda x: setattr(x, "first", 3), lambda x: setattr(x, "new", 1), rename],
    ids=["set", "add", "rename"],
)
def test_a_changed_attribute_is_noticed(change, by_version, monkeypatch):
    monkeypatch.setattr(Snapshot, "_by_version", by_version)
    owner = Owner()
    snapshot = Snapshot([vars(owner)])
    owner.first = 1
    assert snapshot.holds()
    change(owner)
    assert not snapshot.holds()
