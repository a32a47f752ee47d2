"""The rules of a well-formed program: definitions before uses, and each operation's types and shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from rocroller.ir import dtypes, ops
from rocroller.ir.errors import CompilerBug
from rocroller.ir.expr import positions
from rocroller.ir.nodes import Node, Program, Region


def verify(program: Program, host_variables: Iterable[str], after: str = "tracing") -> None:
    """Raise CompilerBug unless the program is well formed. `host_variables` names those that a call binds."""
    variables = {*host_variables, *map(repr, program.tile_sizes)}
    _Verifier(program, after).region(program.body, set(), variables)


def _types(values: Sequence[Node]) -> list[tuple[object, int]]:
    return [(value.dtype, len(value.shape)) for value in values]


def _elementwise(node: Node) -> bool:
    operands = [arg.dtype for arg in node.args]
    if len(operands) != node.op.arity:
        return False
    if node.op is ops.BITCAST and len(node.shape) != len(node.args[0].shape):  # between a lane's words and a scalar
        return len({value.dtype.itemsize * sum(value.shape or [1]) for value in (node, *node.args)}) == 1
    if any(arg.shape != node.shape for arg in node.args):
        return False
    if node.op is ops.FIELD:
        return operands == [dtypes.uint8, dtypes.uint8, dtypes.uint32] and node.dtype in dtypes.PACKED_WIDTHS
    if node.op.result_type is None:
        return node.op is ops.CAST or operands[0].itemsize == node.dtype.itemsize
    if node.op is ops.WHERE:
        return operands == [dtypes.bool_, node.dtype, node.dtype]
    mixed = node.op.name == "ldexp" or (node.op in ops.COMPARISONS and set(operands) == {dtypes.int64, dtypes.uint64})
    alike = mixed or len(set(operands)) == 1
    return alike and operands[0] not in dtypes.NARROW_FLOATS and node.op.result_type(operands) == node.dtype


def _access(node: Node) -> bool:
    values, dynamic = node.args[: node.value_count], node.args[node.value_count :]
    return (
        [arg.dtype for arg in dynamic] in ([], [dtypes.int64, dtypes.bool_])
        and all(arg.shape == node.shape for arg in node.args)
        and all(value.dtype == node.attrs["buffer"].dtype for value in values or [node])
    )


def _view(node: Node) -> bool:
    return node.dtype == node.args[0].dtype and len(node.attrs["index"]) == len(node.args[0].shape)


def _dot(node: Node) -> bool:
    a, b, c, *scales = node.args
    sums = {dtypes.accumulator_of(dtype) for dtype in node.attrs.get("formats", (a.dtype, b.dtype))}
    types = node.dtype == c.dtype and node.dtype in sums and [x.dtype.itemsize for x in scales] in ([], [1, 1])
    depths = a.shape[-1] == b.shape[-2] or "formats" in node.attrs
    return types and depths and c.shape == node.shape == (*a.shape[:-1], b.shape[-1])


def _combining(node: Node) -> bool:
    region, scalars = node.regions[0], [(arg.dtype, 0) for arg in node.args]
    kept = tuple(size for axis, size in enumerate(node.args[0].shape) if axis not in node.attrs.get("axes", ()))
    return (
        (_types(region.params), _types(region.yields)) == (scalars * 2, scalars)
        and all(arg.shape == node.args[0].shape for arg in node.args)
        and [(result.dtype, result.shape) for result in node.results] == [(arg.dtype, kept) for arg in node.args]
    )


def _looping(node: Node) -> bool:
    region, flag = node.regions[0], [(dtypes.bool_, 0)] if node.op is ops.WHILE else []
    carried = _types(node.results)
    return _types(node.args) == _types(region.yields) == flag + carried and _types(region.params) == carried


def _branch(node: Node) -> bool:
    arms = [_types(region.yields) for region in node.regions]
    return _types(node.args) == [(dtypes.bool_, 0)] and arms == [_types(node.results)] * 2


def _global_access(node: Node) -> bool:
    uniform, varying, active = (arg.dtype for arg in node.args[:3])
    return uniform == varying and uniform in (dtypes.int32, dtypes.int64) and active == dtypes.bool_


_RULES: dict[ops.Op, Callable[[Node], bool]] = {
    **dict.fromkeys((ops.LOAD, ops.STORE, ops.ATOMIC), _access),
    **dict.fromkeys((ops.VIEW, ops.FROM_SHARED), _view),
    **dict.fromkeys((ops.REDUCE, ops.SCAN), _combining),
    **dict.fromkeys((ops.LOOP, ops.WHILE), _looping),
    **dict.fromkeys((ops.GLOBAL_LOAD, ops.GLOBAL_STORE, ops.GLOBAL_ATOMIC, ops.GLOBAL_TO_SHARED), _global_access),
    ops.DOT: _dot,
    ops.LOOK_UP: lambda node: _types(node.args[1:]) == [(dtypes.int32, len(node.shape))] * len(node.args[0].shape),
    ops.BRANCH: _branch,
    ops.BIND: lambda node: node.args[0].dtype in dtypes.INTEGERS and not node.args[0].shape,
    ops.VECTOR: lambda node: (sum(arg.dtype.itemsize // 4 for arg in node.args),) == node.shape,
    ops.PACK: lambda node: sum(arg.dtype.itemsize for arg in node.args) == 4,
}


class _Verifier:
    def __init__(self, program: Program, after: str) -> None:
        self.buffers = {buffer.name for buffer in program.buffers}
        self.after = after

    def require(self, condition: object, node: Node, problem: str) -> None:
        if not condition:
            operands = "".join(f"\n    {arg}" for arg in node.args)
            raise CompilerBug(f"After {self.after}, {node} from {node.line} {problem}.{operands}")

    def region(self, region: Region, defined: set[Node], variables: set[str]) -> None:
        """`defined` is restored on return, rather than copied, so that many small regions stay cheap."""
        own, variables = list(region.params), set(variables)
        defined.update(own)
        for node in region.body:
            self.node(node, defined, variables)
            own += (node, *node.results)
            defined.update((node, *node.results))
        for value in region.yields:
            self.require(value in defined, value, "is yielded where it is not defined")
        defined.difference_update(own)

    def node(self, node: Node, defined: set[Node], variables: set[str]) -> None:
        self.require(node not in defined, node, "is defined twice")
        self.require(defined.issuperset(node.args), node, "uses a value that is not defined there")
        self.require(node.attrs.keys() >= set(node.op.attributes), node, f"needs the attributes {node.op.attributes}")
        self.require("buffer" not in node.attrs or node.attrs["buffer"].name in self.buffers, node, "has no buffer")
        if rule := _elementwise if node.op.arity else _RULES.get(node.op):
            self.require(rule(node), node, "has the wrong types or shapes")
        bound = {variable.key for variable in node.bound_variables}
        local = bound | set(map(repr, positions(len(node.shape))))
        for x in node.expressions():
            unknown = [variable for variable in x.free if variable.key not in variables and variable.key not in local]
            self.require(not unknown, node, f"uses {unknown}, which nothing binds there")
        if node.op is ops.BIND:
            self.require(variables.isdisjoint(bound), node, "binds a variable that has a value already")
            variables |= bound
        for region in node.regions:
            self.region(region, defined, variables | bound)
