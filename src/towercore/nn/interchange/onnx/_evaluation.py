"""Folds or lowers a graph's nodes in order, and collects all that is not supported."""

import inspect
from collections import ChainMap
from collections.abc import Iterator
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn.interchange.onnx import _arithmetic, _constants, _moves, _recurrent, _windows
from towercore.nn.interchange.onnx._arena import Arena, Constant
from towercore.nn.interchange.onnx._limits import LimitError, UnsupportedError
from towercore.nn.interchange.onnx._reading import branches_of, read_tensor

_FAMILIES = _moves, _arithmetic, _windows, _recurrent, _constants
OPERATORS = {kind: lower for each in _FAMILIES for kind, lower in each.OPERATORS.items()}
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError)
_signature = cache(inspect.signature)


class Problem(NamedTuple):
    """One line of the message that refuses a file."""

    subject: str
    reason: str
    place: str = ""  # the node or the tensor, if there may be several with the same problem


class Unknown(NamedTuple):
    """Stands for the result of a node that has a problem, or that reads another unknown value.

    A file is refused only if one of its outputs is unknown.
    """

    causes: tuple["Problem | Unknown", ...]


def _unknowns(values: list[Any]) -> tuple[Unknown, ...]:
    return tuple(value for value in values if isinstance(value, Unknown))


def problems_in(values: list[Any]) -> list[Problem]:
    pending: list[Problem | Unknown] = list(_unknowns(values))
    found, seen = list[Problem](), set[int]()
    while pending:
        if isinstance(cause := pending.pop(), Problem):
            found.append(cause)
        elif id(cause) not in seen:
            seen.add(id(cause))
            pending += cause.causes
    return found[::-1]


def _names_read(node: Any) -> list[str]:
    """Its inputs, and the names that its branches may take from outside."""
    names = [name for name in node.input if name]
    for branch in branches_of(node):
        inner = [name for each in branch.node for name in _names_read(each)]
        own = {name for each in branch.node for name in each.output}
        names += [
            name for name in (*inner, *[each.name for each in branch.output]) if name not in own
        ]
    return names


def _in_order(nodes: Any) -> list[Any]:
    """The nodes in an order in which they can run. Some exporters leave them unsorted."""
    made = [(name, index) for index, node in enumerate(nodes) for name in node.output if name]
    makers = dict(made)
    if len(makers) < len(made):
        raise InvalidArgumentError("two of its nodes make a value of one name")
    needs = {
        i: {makers[n] for n in _names_read(node) if n in makers} for i, node in enumerate(nodes)
    }
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return list(nodes)
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise InvalidArgumentError("its nodes form a cycle") from None


class Evaluation:
    """Evaluates nodes. A value is a constant array, a `Tensor`, a list of those, or `Unknown`.

    `inputs` names the float inputs, and `data` those of them that are no state.
    """

    def __init__(self, arena: Arena, folder: str, inputs: list[str], data: set[str]) -> None:
        self._arena, self._folder, self._data = arena, folder, data
        # The float inputs that each value depends on, or would if it were known.
        self._sources = {name: {name} for name in inputs}

    def run(self, graph: Any, scope: ChainMap[str, Any]) -> list[Any]:
        """The graph's outputs. `scope` has its inputs, which take the place of any initializers."""
        for tensor in graph.initializer:
            if tensor.name not in scope.maps[0]:
                self._sources[tensor.name] = set()
                try:
                    scope[tensor.name] = self._tensor(tensor)
                except LimitError:
                    raise
                except (UnsupportedError, *_MALFORMED) as error:
                    scope[tensor.name] = Unknown((Problem("weights", str(error), tensor.name),))
        for node in _in_order(graph.node):
            read = [] if node.op_type in ("Shape", "Size") else _names_read(node)
            sources = {source for name in read for source in self._sources.get(name, ())}
            for name, result in zip(node.output, self._node(node, scope), strict=True):
                scope[name] = result
                self._sources[name] = set() if isinstance(result, np.ndarray) else sources
        return [self._look_up(each.name, scope) for each in graph.output]

    def _tensor(self, tensor: Any) -> Any:
        self._arena.charge(tensor.dims)
        return read_tensor(tensor, self._folder)

    def _look_up(self, name: str, scope: ChainMap[str, Any]) -> Any:
        if name in scope:
            return scope[name]
        return Unknown((Problem("a value", "no node or dense initializer makes it", name),))

    def _node(self, node: Any, scope: ChainMap[str, Any]) -> list[Any]:
        """A node's outputs. If an input is unknown, the node is checked but not lowered."""
        inputs = [self._look_up(name, scope) if name else None for name in node.input]
        causes = _unknowns(inputs)
        place = node.name or next(iter(node.output), "")
        self._arena.node, self._arena.num_outputs = place, len(node.output)
        results: Any = ()
        try:
            reasons = list(self._objections(node))
            if not reasons and not causes:
                with np.errstate(all="ignore"):
                    results = self._lowered(node, inputs, scope)
                reasons = [f"outputs after the first {len(results)} are not supported"]
            elif node.op_type == "If":
                causes += self._unknowns_of_branches(node, scope)
        except LimitError:
            raise
        except UnsupportedError as error:
            reasons = [str(error)]
        except _MALFORMED as error:
            reasons = [f"it is malformed: {error}"]
        unknown = Unknown((*causes, *[Problem(node.op_type, reason, place) for reason in reasons]))
        return [*results, *[unknown] * len(node.output)][: len(node.output)]

    def _unknowns_of_branches(self, node: Any, scope: ChainMap[str, Any]) -> tuple[Unknown, ...]:
        """Check both branches, but lower neither: shapes need fit only the one that is taken."""
        hidden = ChainMap(
            {name: Unknown(_unknowns([scope[name]])) for name in _names_read(node) if name in scope}
        )
        return _unknowns(
            [v for each in branches_of(node) for v in self.run(each, hidden.new_child())]
        )

    def _objections(self, node: Any) -> Iterator[str]:
        """All that its operator's signature shows to be wrong with a node."""
        import onnx

        kind, opset = node.op_type, self._arena.opset
        if node.domain not in ("", "ai.onnx"):
            raise UnsupportedError(f"the domain {quoted(node.domain)} is not supported")
        if kind not in OPERATORS:
            raise UnsupportedError("it is not supported")
        if not onnx.defs.has(kind, opset):
            raise UnsupportedError(f"opset {opset} has no such operator")
        schema, parameters = (
            onnx.defs.get_schema(kind, opset),
            _signature(OPERATORS[kind]).parameters,
        )
        required = node.input[: schema.min_input if len(schema.inputs) > 1 else None]
        if not schema.min_input <= len(node.input) <= schema.max_input or not all(required):
            raise ValueError(f"its inputs are {quoted(list(node.input))}")
        for each in node.attribute:
            defined: Any = schema.attributes.get(each.name)
            if each.name not in parameters or not defined or each.type != int(defined.type):
                yield f"its attribute {quoted(each.name)} is not supported"
            elif get_origin(allowed := parameters[each.name].annotation) is Literal and (
                (value := self._attribute(each)) not in get_args(allowed)
            ):
                yield f"its {each.name} {quoted(value)} is not supported"
        sources = [self._sources.get(name, set()) for name in node.input]
        needs = [
            (f"its input {quoted(formal.name)} must be constant", found)
            for formal, own, found in zip(
                schema.inputs, [*parameters.values()][1:], sources, strict=False
            )
            if own.annotation == Constant
        ]
        if kind in _constants.OPERATORS:
            needs = [("it is supported only on constants", set().union(*sources))]
        elif kind in ("Gemm", "MatMul") and sources[0]:
            needs = [("one of its factors must be constant", sources[1])]
        for rule, found in needs:
            if found and self._data <= found:  # Fixing those inputs would leave no data.
                yield rule
            elif found:
                names = ", ".join(map(quoted, sorted(found)))
                yield f"{rule}; if {names} never changes, give it in constants="

    def _attribute(self, attribute: Any) -> Any:
        import onnx

        if attribute.type == attribute.TENSOR:
            return self._tensor(attribute.t)
        value = onnx.helper.get_attribute_value(attribute)
        return value.decode() if isinstance(value, bytes) else value

    def _lowered(self, node: Any, inputs: list[Any], scope: ChainMap[str, Any]) -> list[Any]:
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        made = OPERATORS[node.op_type](self._arena, *inputs, **attributes)
        if node.op_type == "If":
            return self.run(made, scope.new_child())
        results = made if isinstance(made, tuple) else (made,)
        for result in results:
            self._arena.charge([len(result)] if isinstance(result, list) else result.shape)
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]
