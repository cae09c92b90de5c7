"""A bounded cache. A plan's code is freed with the last reference to the plan."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Cache(Generic[Item]):
    """Keeps the most recently used items, up to a total weight."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._items: OrderedDict[Hashable, tuple[Item, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def least_recent(self, keys: Collection[Hashable]) -> Hashable:
        with self._lock:
            return next((key for key in self._items if key in keys), None)

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if found := self._items.pop(key, None):
                self._weight -= found[1]

    def get(self, key: Hashable) -> Item | None:
        with self._lock:
            found = self._items.get(key)
            if found is None:
                return None
            self._items.move_to_end(key)
            return found[0]

    def put(self, key: Hashable, item: Item, weight: int = 1) -> Item:
        """Give the item now kept under `key`: an earlier one, if another thread was first."""
        with self._lock:
            if key in self._items:
                return self._items[key][0]
            self._items[key] = (item, weight)
            self._weight += weight
            while self._weight > self._capacity and len(self._items) > 1:
                self._weight -= self._items.popitem(last=False)[1][1]
            return item
