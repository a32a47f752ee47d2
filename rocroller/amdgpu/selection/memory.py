"""Loads, stores, atomics and barriers."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.registers import EXEC, M0
from rocroller.amdgpu.selection.conditions import FALSE, TRUE, choose_scalar
from rocroller.amdgpu.selection.conversions import locate
from rocroller.amdgpu.selection.emitter import Emitter
from rocroller.amdgpu.selection.facts import word_count
from rocroller.amdgpu.selection.integers import wide_sum, word_op
from rocroller.amdgpu.selection.selector import Selector, rule
from rocroller.amdgpu.targets import has
from rocroller.amdgpu.virtual import ESSENTIAL, ONES, Accesses, Value, Word, bind, is_scalar, words_in
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Buffer, Node, Role

_IN_RANGE = (1 << 31) - 1  # a descriptor's size: every access that should happen ends within it
_OUT_OF_RANGE = 1 << 31  # the offset of a lane that should not take part
_RAW_BUFFER = 0x00027000  # a descriptor's last word
_GLOBAL_IMMEDIATES, _SHARED_IMMEDIATES = 1 << 12, 1 << 16
_HOST_ROLES = (Role.STATUS, Role.LOG)
_SHARED = "shared memory"
_READS_SHARED: Accesses = ((_SHARED, False),)
_WRITES_SHARED: Accesses = ((_SHARED, True),)
_COPIES: Accesses = (("copies to LDS", True),)  # they keep their order, since barriers count them

_GLOBAL_SIZES = {1: "byte", 2: "short", 4: "dword", 8: "dwordx2", 16: "dwordx4"}
_ATOMIC_STEMS = {"exchange": "swap", "cas": "cmpswap"}


def _bytes_of(node: Node) -> int:
    return 4 * word_count(node) if node.shape else node.dtype.itemsize


def _memory_of(buffer: Buffer) -> Hashable:
    """The caller's arrays may overlap one another. Nothing else does."""
    return Role.ARGUMENT if buffer.role is Role.ARGUMENT else buffer


def _stored(s: Selector, node: Node) -> tuple[Value, str]:
    """The registers that a store takes a value from, and the suffix that its name then needs."""
    if _bytes_of(node) < 4:
        word, byte = locate(s, node)
        if byte == 2:
            return s.held("v", word), "_d16_hi"
    return s.held("v", s.values[node]), ""


# Global memory.


class _Place(NamedTuple):
    """How an instruction names an address."""

    space: str  # "buffer" or "global"
    vector: Value | None
    scalars: tuple[Value, ...]
    modifiers: dict[str, int]
    mask: Value  # what EXEC must be limited to


def _descriptor(e: Emitter, address: Value, size: Value) -> Value:
    """Only `size` may change within a loop, so the other words are set outside."""
    words = bind(tuple([Word("s", e.depth) for _ in range(4)]))
    e.assign(words[2], size, urgency=2 * e.depth)
    depth = e.depth
    e.switch(0)
    for index, source in ((0, address[0]), (1, address[1]), (3, _RAW_BUFFER)):
        e.move(words[index], source)
    e.switch(depth)
    return words


def _size_if(s: Selector, condition: Node, mask: Value, size: Value) -> Value:
    """`mask` tells `once` where the condition is known."""
    return choose_scalar(s, condition, size, 0)


def _masked(e: Emitter, offset: Value, mask: Value) -> Value:
    return e.valu("v_cndmask_b32", _OUT_OF_RANGE, offset, mask)


def _both(s: Selector, a: Value, b: Value) -> Value:
    return s.salu("s_and_b64", a, b)


def _size_and_mask(s: Selector, condition: Node, size: Value) -> tuple[Value, Value]:
    """Whole waves drop out by a descriptor of no size, which leaves the mask to the rest of a condition."""
    mask = s.values[condition]
    if condition in s.uniform_conditions:
        return s.once(_size_if, condition, mask, size), TRUE
    if condition not in s.partly_uniform:
        return size, mask
    size, first = _size_and_mask(s, condition.args[0], size)
    size, second = _size_and_mask(s, condition.args[1], size)
    return size, second if first == TRUE else first if second == TRUE else s.once(_both, first, second)


def _buffer_place(s: Selector, node: Node) -> _Place:
    """Lanes drop out by an offset that is out of range."""
    uniform, varying, active = node.args[:3]
    scalar, vector, (size, mask) = s.values[uniform], s.values[varying], _size_and_mask(s, active, _IN_RANGE)
    immediate = node.attrs["immediate"]
    if type(scalar) is int:
        scalar, immediate = 0, immediate + scalar
    if type(vector) is int:
        vector, immediate = 0, immediate + vector
    if mask != TRUE:
        vector = s.once(_masked, vector, mask)
    if type(scalar) is not int:
        scalar = s.held("s", scalar)
    room = 1 if node.op is ops.GLOBAL_TO_SHARED else _GLOBAL_IMMEDIATES  # there it would move the LDS address too
    if excess := immediate & -room & ONES:
        scalar = s.held("s", s.once(word_op, ops.ADD, scalar, excess))
    scalars = s.once(_descriptor, s.address(node.attrs["buffer"]), size), scalar
    modifiers = {"offset": immediate % room}
    if vector == 0:
        return _Place("buffer", None, scalars, modifiers, TRUE)
    modifiers["offen"] = 1
    return _Place("buffer", s.held("v", vector), scalars, modifiers, TRUE)


def _flat_place(s: Selector, node: Node) -> _Place:
    uniform, varying, mask = s.operands(node)[:3]
    if not is_scalar(uniform):
        uniform = s.held("s", uniform)
    base = s.once(wide_sum, ops.ADD, s.address(node.attrs["buffer"]), uniform)
    immediate = node.attrs["immediate"]
    if excess := immediate & -_GLOBAL_IMMEDIATES:
        base = s.once(wide_sum, ops.ADD, base, (excess & ONES, excess >> 32 & ONES))
    modifiers = {"offset": immediate - excess}
    if varying[1] == 0:
        return _Place("global", s.held("v", varying[0]), (s.held("s", base),), modifiers, mask)
    return _Place("global", s.held("v", s.once(wide_sum, ops.ADD, base, varying)), (None,), modifiers, mask)


def _place(s: Selector, node: Node) -> _Place:
    place = (_buffer_place if node.args[1].dtype.itemsize == 4 else _flat_place)(s, node)
    has_scopes = has(s.processor, Feature.SCOPES)
    if node.attrs["buffer"].role in _HOST_ROLES and has_scopes:
        place.modifiers.update({"sc1": 1} if node.op is ops.GLOBAL_ATOMIC else {"sc0": 1, "sc1": 1})
    elif node.attrs.get("contended"):
        place.modifiers["sc1" if has_scopes else "sc0"] = 1  # device scope
    return place


def _access(s: Selector, node: Node, place: _Place, name: str, result: Value | None, data: Value | None) -> None:
    """A buffer instruction has one operand for both its data and its result."""
    space, vector, scalars, modifiers, mask = place
    accesses = ((_memory_of(node.attrs["buffer"]), data is not None),)
    if space == "buffer":
        s.emit(f"buffer_{name}", (data or result, vector, *scalars), modifiers, accesses)
        return
    operands = (*filter(None, (result, vector, data)), *scalars)
    if mask == TRUE:
        s.emit(f"global_{name}", operands, modifiers, accesses)
        return
    saved = s.salu("s_and_saveexec_b64", mask)
    first = len(s.code) - 1
    op = s.emit(f"global_{name}", operands, modifiers, accesses)
    op.reads = [*op.reads, *op.writes]  # inactive lanes keep what they held
    s.emit("s_mov_b64", (EXEC, saved), accesses=ESSENTIAL)
    s.glue(first)


def _result(s: Selector, node: Node, place: _Place) -> Value:
    count = word_count(node)
    return s.new("v", count) if place.mask == TRUE else s.copy("v", (0,) * count)


def _scalar_load(s: Selector, node: Node) -> Value | None:
    """Words that a whole wave wants and that nothing writes can come through the scalar cache."""
    uniform, varying, active = s.operands(node)
    if "is_constant" not in node.attrs or active != TRUE or node.args[1].dtype.itemsize != 4 or _bytes_of(node) < 4:
        return None
    if not is_scalar(uniform) or not is_scalar(varying):
        return None
    offset = 0
    for part in (uniform, varying, node.attrs["immediate"]):
        offset = s.once(word_op, ops.ADD, offset, part) if offset != 0 != part else offset or part
    result, base = s.new("s", word_count(node)), s.held("s", s.address(node.attrs["buffer"]))
    s.emit(f"s_load_{_GLOBAL_SIZES[_bytes_of(node)]}", (result, base, s.held("s", offset)))
    return result


@rule(ops.GLOBAL_LOAD)
def _global_load(s: Selector, node: Node) -> Value:
    if (words := _scalar_load(s, node)) is not None:
        return words
    place, size = _place(s, node), _bytes_of(node)
    result = _result(s, node, place)
    extension = "" if size >= 4 else "s" if node.dtype in dtypes.SIGNED else "u"
    _access(s, node, place, f"load_{extension}{_GLOBAL_SIZES[size]}", result, None)
    _, varying, active = node.args
    if node.shape or node.dtype not in dtypes.INTEGERS or not is_scalar(s.values[varying]):
        return result
    is_uniform = active in s.uniform_conditions or s.values[active] in (TRUE, FALSE)
    return s.held("s", result) if is_uniform else result


@rule(ops.GLOBAL_STORE)
def _global_store(s: Selector, node: Node) -> None:
    data, suffix = _stored(s, node.args[3])
    _access(s, node, _place(s, node), f"store_{_GLOBAL_SIZES[_bytes_of(node.args[3])]}{suffix}", None, data)


def _atomic_name(kind: str, dtype: dtypes.DType) -> str:
    if kind == "add" and dtype in dtypes.FLOATS:
        return f"atomic_add_f{8 * dtype.itemsize}"
    sign = "" if kind not in ("min", "max") else "s" if dtype in dtypes.SIGNED else "u"
    return f"atomic_{sign}{_ATOMIC_STEMS.get(kind, kind)}{'_x2' * (dtype.itemsize == 8)}"


@rule(ops.GLOBAL_ATOMIC)
def _global_atomic(s: Selector, node: Node) -> Value:
    place, name = _place(s, node), _atomic_name(node.attrs["kind"], node.args[3].dtype)
    words = tuple([word for operand in s.operands(node)[3:] for word in words_in(operand)])
    data = words if len(words) > 1 else words[0]
    if not s.uses[node]:
        _access(s, node, place, name, None, s.held("v", data))
        return None
    if place.space == "global":
        result, data = _result(s, node, place), s.held("v", data)
    else:
        data = s.copy("v", data)
        result = data[: word_count(node)] if word_count(node) > 1 else words_in(data)[0]
    _access(s, node, place, f"{name}_rtn", result, data)
    return result


# Shared memory.


def _shared_place(s: Selector, node: Node) -> tuple[Value, dict[str, int]]:
    address, immediate = s.values[node.args[0]], node.attrs["immediate"]
    if type(address) is int:
        address, immediate = 0, address + immediate & ONES
    if excess := immediate & -_SHARED_IMMEDIATES & ONES:
        address = s.once(word_op, ops.ADD, address, excess)
    return s.held("v", address), {"offset": immediate % _SHARED_IMMEDIATES}


@rule(ops.SHARED_LOAD)
def _shared_load(s: Selector, node: Node) -> Value:
    (address, modifiers), size = _shared_place(s, node), _bytes_of(node)
    if special := node.attrs["instruction"]:
        name = special.name
    else:
        name = f"ds_read_{'b' if size >= 4 else 'i' if node.dtype in dtypes.SIGNED else 'u'}{8 * size}"
    result = s.new("v", size + 3 >> 2)
    s.emit(name, (result, address), modifiers, _READS_SHARED)
    return result


@rule(ops.SHARED_STORE)
def _shared_store(s: Selector, node: Node) -> None:
    (address, modifiers), (data, suffix) = _shared_place(s, node), _stored(s, node.args[1])
    s.emit(f"ds_write_b{8 * _bytes_of(node.args[1])}{suffix}", (address, data), modifiers, _WRITES_SHARED)


@rule(ops.GLOBAL_TO_SHARED)
def _global_to_shared(s: Selector, node: Node) -> None:
    """M0 has the address of the wave's first lane."""
    place, (first, own) = _place(s, node), s.operands(node)[3:]
    s.emit("s_add_u32", (M0, s.held("s", own), first if type(first) is int else s.held("s", first)), accesses=ESSENTIAL)
    s.emit("buffer_load_dwordx4_lds", (place.vector, *place.scalars), place.modifiers, _COPIES).glued = True


@rule(ops.BARRIER)
def _barrier(s: Selector, node: Node) -> None:
    if not node.attrs["orders_global"]:
        waits = {"vmcnt": node.attrs["pending"][0]} if "pending" in node.attrs else {}
        s.emit("s_barrier", (), waits, _WRITES_SHARED + _COPIES)
        return
    memories = dict.fromkeys(_memory_of(buffer) for buffer in s.launch.arguments if isinstance(buffer, Buffer))
    s.emit("s_barrier", (), {"vmcnt": 0}, (*_WRITES_SHARED, *_COPIES, *[(memory, True) for memory in memories]))
