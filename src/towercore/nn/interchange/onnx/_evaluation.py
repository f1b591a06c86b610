"""Folds or lowers a graph's nodes in order, and collects all that is not supported."""

import inspect
from collections import ChainMap
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, cast

import numpy as np

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn.interchange.onnx import _arithmetic, _moves, _recurrent, _windows
from towercore.nn.interchange.onnx._arena import Arena, Tensor, known
from towercore.nn.interchange.onnx._limits import LimitError, UnsupportedError, checked_size
from towercore.nn.interchange.onnx._reading import branches_of, read_tensor

OPERATORS = {
    **_moves.OPERATORS,
    **_arithmetic.OPERATORS,
    **_windows.OPERATORS,
    **_recurrent.OPERATORS,
}
# These are supported only on constants, as in arithmetic on shapes, where onnx's reference
# evaluator computes them. None makes more items than its inputs broadcast to.
FOLDED = frozenset(
    [
        "And",
        "ArgMax",
        "ArgMin",
        "Ceil",
        "Cos",
        "CumSum",
        "Equal",
        "Floor",
        "GreaterOrEqual",
        "LessOrEqual",
        "Mean",
        "Mod",
        "Not",
        "Or",
        "Reciprocal",
        "ReduceL1",
        "ReduceL2",
        "ReduceMin",
        "ReduceProd",
        "ReduceSumSquare",
        "Round",
        "Sign",
        "Sin",
        "Softplus",
        "Sum",
        "Xor",
    ]
)
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError)
_signature = cache(inspect.signature)


class Problem(NamedTuple):
    subject: str
    reason: str
    place: str = ""  # the node or the tensor, if there may be several with the same problem


class Unknown(NamedTuple):
    """What a node with a problem makes, and all that follows. No output may depend on it."""

    causes: tuple["Problem | Unknown", ...]
    varies: bool  # whether it would depend on the data, and not only on shapes and constants


def problems_in(values: list[Any]) -> list[Problem]:
    pending: list[Problem | Unknown] = [value for value in values if isinstance(value, Unknown)]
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
    """Some exporters leave their nodes unsorted."""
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
    """A value is a constant array, a `Tensor`, a list of those, or `Unknown`."""

    def __init__(self, arena: Arena, folder: str, inputs: list[str]) -> None:
        self._arena, self._folder = arena, folder
        self._sources = {name: frozenset([name]) for name in inputs}  # the inputs behind each value

    def run(self, graph: Any, scope: ChainMap[str, Any]) -> list[Any]:
        """The graph's outputs. `scope` has its inputs, which take the place of any initializers."""
        for tensor in graph.initializer:
            if tensor.name not in scope.maps[0]:
                try:
                    scope[tensor.name] = self._tensor(tensor)
                except LimitError:
                    raise
                except (UnsupportedError, *_MALFORMED) as error:
                    scope[tensor.name] = Unknown(
                        (Problem("weights", str(error), tensor.name),), False
                    )
        for node in _in_order(graph.node):
            results = self._node(node, scope)
            sources = frozenset().union(
                *[self._sources.get(name, ()) for name in _names_read(node)]
            )
            for name, result in zip(node.output, results, strict=True):
                scope[name] = result
                if isinstance(result, Tensor):
                    self._sources[name] = sources
        return [self._look_up(each.name, scope) for each in graph.output]

    def _tensor(self, tensor: Any) -> Any:
        self._arena.charge(tensor.dims)
        return read_tensor(tensor, self._folder)

    def _look_up(self, name: str, scope: ChainMap[str, Any]) -> Any:
        if name in scope:
            return scope[name]
        return Unknown((Problem("a value", "no node or dense initializer makes it", name),), False)

    def _node(self, node: Any, scope: ChainMap[str, Any]) -> list[Any]:
        inputs = [self._look_up(name, scope) if name else None for name in node.input]
        causes: list[Any] = [value for value in inputs if isinstance(value, Unknown)]
        varies = node.op_type not in ("Shape", "Size") and any(
            isinstance(value, Tensor) or (isinstance(value, Unknown) and value.varies)
            for value in inputs
        )
        place = node.name or next(iter(node.output), "")
        self._arena.node, self._arena.num_outputs = place, len(node.output)
        results: Any = ()
        try:
            with np.errstate(all="ignore"):
                results = self._lowered(node, inputs, scope, causes, varies)
            reason = f"outputs after the first {len(results)} are not supported"
        except LimitError:
            raise
        except UnsupportedError as error:
            reason = str(error) + self._remedy(node, inputs, error.needed)
        except _MALFORMED as error:
            reason = f"it is malformed: {error}"
        else:
            if causes:
                return [Unknown(tuple(causes), varies or node.op_type == "If")] * len(node.output)
        unknown = Unknown(
            (*causes, Problem(node.op_type, reason, place)), varies or node.op_type == "If"
        )
        return [*results, *[unknown] * len(node.output)][: len(node.output)]

    def _remedy(self, node: Any, inputs: list[Any], needed: Any) -> str:
        names = [name for name, value in zip(node.input, inputs, strict=True) if value is needed]
        if needed is None or not names:
            return ""
        sources = ", ".join(map(quoted, sorted(self._sources.get(names[0], ()))))
        return f"; if {sources} never changes, give it in constants="

    def _lowered(
        self,
        node: Any,
        inputs: list[Any],
        scope: ChainMap[str, Any],
        causes: list[Any],
        varies: bool,
    ) -> tuple[Any, ...]:
        """The node's results. If there are `causes`, it is only checked."""
        if node.domain not in ("", "ai.onnx"):
            raise UnsupportedError(
                f"operators of the domain {quoted(node.domain)} are not supported"
            )
        if node.op_type == "If":
            return self._branch(node, inputs[0], scope, causes)
        if node.op_type in FOLDED and not varies:
            return () if causes else self._folded(node, inputs)
        if (lower := OPERATORS.get(node.op_type)) is None:
            extent = "supported only on constants" if node.op_type in FOLDED else "not supported"
            raise UnsupportedError(f"it is {extent}")
        self._check_attributes(node, lower)
        if causes:
            return ()
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        results = lower(self._arena, *inputs, **attributes)
        results = results if isinstance(results, tuple) else (results,)
        results = tuple(
            np.asarray(each) if isinstance(each, np.generic) else each for each in results
        )
        for result in results:
            self._arena.charge([len(result)] if isinstance(result, list) else result.shape)
        return results

    def _check_attributes(self, node: Any, lower: Any) -> None:
        """An attribute must be the operator's at the file's opset, and be one that is handled."""
        import onnx

        if not onnx.defs.has(node.op_type, self._arena.opset):
            raise UnsupportedError(f"opset {self._arena.opset} has no such operator")
        defined = onnx.defs.get_schema(node.op_type, self._arena.opset).attributes
        parameters = _signature(lower).parameters
        wrong = [
            each.name
            for each in node.attribute
            if each.name not in defined
            or each.type != int(cast(Any, defined[each.name].type))
            or not (each.name in parameters or "attributes" in parameters)
        ]
        if wrong:
            raise UnsupportedError(
                f"its attribute {', '.join(map(quoted, wrong))} is not supported"
            )

    def _attribute(self, attribute: Any) -> Any:
        import onnx

        if attribute.type == attribute.TENSOR:
            return self._tensor(attribute.t)
        value = onnx.helper.get_attribute_value(attribute)
        return value.decode() if isinstance(value, bytes) else value

    def _branch(
        self, node: Any, condition: Any, scope: ChainMap[str, Any], causes: list[Any]
    ) -> tuple[Any, ...]:
        branches = {each.name: each.g for each in node.attribute}
        if causes:
            return ()
        chosen = "then_branch" if known(condition, "condition").item() else "else_branch"
        return tuple(self.run(branches[chosen], scope.new_child()))

    def _folded(self, node: Any, inputs: list[Any]) -> tuple[Any, ...]:
        from onnx.reference import ReferenceEvaluator

        if not node.op_type.startswith(("Reduce", "CumSum")):
            checked_size(np.broadcast_shapes(*[value.shape for value in inputs]))
        evaluator = ReferenceEvaluator(node, opsets={"": self._arena.opset})
        results: Any = evaluator.run(
            None, {n: v for n, v in zip(node.input, inputs, strict=True) if n}
        )
        self._arena.charge(np.shape(results[0]))
        return tuple(map(np.asarray, results))
