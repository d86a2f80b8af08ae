"""Finds out whether the ranks of a job have listed the same files."""

from __future__ import annotations

import os
import weakref
from collections import Counter

import torch.distributed

from streamrec import Dataset, Error

_made: Counter[str] = Counter()
_waiting: weakref.WeakSet[Agreement] = weakref.WeakSet()


def group_exists() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Agreement:
    """One dataset's listing, to compare with that of the same dataset on the other ranks.

    The first rank leaves a digest in the process group's store, and each later one compares its own with it.
    No rank waits for another, so a dataset that only some ranks make is fine.
    """

    def __init__(self, data: Dataset) -> None:
        """Datasets are the same if they have the same sources, and as many with those were made before."""
        listings = [source.listing for source in data._sources if source.listing]
        name = "/".join(asked for asked, _ in listings)
        _made[name] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store may outlive the ranks.
        self._key = f"streamrec/listing/{attempt}/{name}/{_made[name]}"
        self._ours = " and ".join(found for _, found in listings)
        self._theirs: str | None = None
        _waiting.add(self)

    def compare(self) -> None:
        """Ask the store, once, as soon as there is a process group."""
        if self in _waiting and group_exists():
            store = torch.distributed.distributed_c10d._get_default_store()
            self._theirs = store.compare_set(self._key, "", self._ours).decode()
            _waiting.discard(self)

    def check(self) -> None:
        self.compare()
        if self._theirs not in (None, self._ours):
            raise Error(
                f"the ranks have listed different files: this one {self._ours}, and another {self._theirs}."
                " Their shards would lose and repeat records: start again once the files have stopped"
                " changing, or give every rank the same list of files"
            )


def _compare_waiting() -> None:
    for agreement in list(_waiting):
        agreement.compare()


# A forked DataLoader worker must not use its parent's connection to the store, so the parent asks first.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_compare_waiting, after_in_child=_waiting.clear)
