"""Takes one container of a tree apart, and makes another like it. `trees` says what one is."""

from collections.abc import Iterable
from typing import Any

from towercore._kernels.arrays.records import field_names, new_record
from towercore._kernels.arrays.trees import container_kind


def children_of(container: Any) -> dict[Any, Any]:
    """By key, position or name of field, in the container's own order."""
    kind = container_kind(container)
    if kind == "record":
        return {name: getattr(container, name) for name in field_names(container)}
    return dict(container.items() if kind == "mapping" else enumerate(container))


def with_children(container: Any, children: Iterable[Any]) -> Any:
    """A container of the same kind, with these in place of its own. A mapping becomes a dict."""
    match container_kind(container):
        case "mapping":
            return dict(zip(container, children, strict=True))
        case "record":
            return new_record(type(container), list(children))
        case "named":
            return container._make(children)
        case kind:
            return list(children) if kind == "list" else tuple(children)
