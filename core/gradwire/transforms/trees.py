"""Tuples, lists and dicts of tensors, as functions take and return them."""

from collections.abc import Callable, Iterable
from typing import Any

from gradwire.graph import current_trace, is_tracing


def is_numbers(value: object) -> bool:
    """A list of numbers is one tensor, not a container."""
    return isinstance(value, list) and all(
        type(item) in (bool, int, float, complex) or is_numbers(item) for item in value
    )


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: tree_map(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list) and not is_numbers(tree):
        if is_tracing():
            current_trace().charge_step(len(tree))
        items = [tree_map(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """Give a tree like `tree` whose leaves are `values`."""
    remaining = iter(values)
    return tree_map(lambda _: next(remaining), tree)
