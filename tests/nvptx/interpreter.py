"""Runs PTX text, as the PTX ISA describes it, and shares nothing with the printer.

Each warp runs until it must wait, and they take turns in a random order. `ordering` finds the races."""

import functools
import itertools
import random
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.nvptx.ordering import Barrier, ClusterBarrier, Fault, Mbarrier, Queue, SharedMemory, demand, new_clock
from tests.nvptx.scalars import TYPES, flushed, meaning

_WARP, _CHUNK, _RANK_SHIFT = 32, 16, 24  # a cluster's address has its workgroup's rank above the offset
_LANES = np.arange(_WARP)
_NOISE = re.compile(r"//[^\n]*|^\s*\.(?:loc|file)\b[^\n]*|\.(?:reg|pragma)\b[^;]*;", re.M)
_ENTRY = re.compile(r"\.entry\s+(\w+)\s*\((.*?)\)(.*?)\{(.*?\bret;)[^;]*?\}", re.S)
_STATEMENT = re.compile(r"([\w$]+):(?!:)|(?:@(!?)([%\w]+)\s+)?([a-z][\w.:]*)\s*([^;]*);")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_U8, _U32, _S32, _U64, _F32, _PRED = (TYPES[name] for name in ("u8", "u32", "s32", "u64", "f32", "pred"))
_SPANS = {1: 128, 2: 64, 3: 32}  # by a matrix descriptor's swizzle mode
_ATOMICS = {"add": np.add, "min": min, "max": max, "exch": lambda old, new: new}
_ATOMICS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_ATOMICS |= {"cas": lambda old, expected, new: new if old == expected else old}


class TensorMap(NamedTuple):
    """What cuTensorMapEncodeTiled was given. `strides` are bytes, and `span` is the swizzle's."""

    address: int
    itemsize: int
    extents: tuple
    strides: tuple
    box: tuple
    span: int


class _Instruction(NamedTuple):
    text: str
    is_negated: bool
    guard: str | None
    name: str
    words: list
    operands: list
    registers: frozenset
    scalar: tuple | None


def _operand(text):
    """A vector is a list, and an address is a tuple of its base and its offset or its coordinates."""
    if text[0] == "{":
        return re.findall(r"[^,\s{}]+", text)
    if text[0] != "[":
        return text
    base, rest = re.fullmatch(r"\[\s*([%\w]+)\s*[+,]?\s*(.*?)\s*\]", text).groups()
    return base, _operand(rest) if "{" in rest else int(rest or 0)


@functools.cache
def _literal(text):
    value = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    return np.full(_WARP, value % 2**64, _U64)


class Entry:
    def __init__(self, parameters, directives, body):
        declared = re.findall(r"\.[a-z](\d+)[^,]*?(\w+)(?:\[(\d+)\])?\s*(?:,|$)", parameters)
        self.parameters = {name: int(bits) // 8 * int(count or 1) for bits, name, count in declared}
        numbers = dict(re.findall(r"\.(\w+)\s+(\d+)", directives))
        self.threads, self.cluster = int(numbers["reqntid"]), int(numbers.get("reqnctapercluster", 1))
        self.registers = int(numbers.get("maxnreg", 0))
        self.code, self.labels = [], defaultdict(list)
        for found in _STATEMENT.finditer(body):
            label, negation, guard, opcode, operands = found.groups()
            if label:
                self.labels[label].append(len(self.code))
                continue
            name, *words = opcode.split(".")
            parts = list(map(_operand, _OPERAND.findall(operands))), frozenset(re.findall(r"%\w+", operands))
            self.code.append(_Instruction(found[0], bool(negation), guard, name, words, *parts, meaning(name, words)))

    def run(self, workgroups, shared_bytes, arguments, machine, starts_early=False):
        """`machine` has `locate`, from an address to bytes and an offset, and `tensor_map`, from an argument."""
        given = dict(zip(self.parameters, arguments, strict=True))
        with np.errstate(all="ignore"):
            for first in range(0, workgroups, self.cluster):
                _Cluster(self, first, shared_bytes, given, machine, starts_early).run(random.Random(first))


def entries_of(ptx):
    return {name: Entry(*parts) for name, *parts in _ENTRY.findall(_NOISE.sub("", ptx))}


class _Cluster:
    def __init__(self, entry, first, shared_bytes, arguments, machine, starts_early):
        self.entry, self.arguments, self.machine, self.starts_early = entry, arguments, machine, starts_early
        count, ranks = -(-entry.threads // _WARP), range(entry.cluster)
        self.agents, self.progress, self.spare_registers = itertools.count(1), 0, [0] * entry.cluster
        self.memories = [SharedMemory(shared_bytes) for _ in ranks]
        self.barriers, self.barrier = {}, ClusterBarrier(count * entry.cluster)
        self.mbarriers = defaultdict(lambda: Mbarrier(next(self.agents)))
        self.warps = [_Warp(self, first, rank, number) for rank in ranks for number in range(count)]

    def run(self, chance):
        running = [warp.run() for warp in self.warps]
        while running:
            before = self.progress
            running = [steps for steps in chance.sample(running, len(running)) if next(steps, False)]
            demand(self.progress > before, "every warp waits for ever")
        for rank, memory in enumerate(self.memories):
            memory.give_up(np.max([warp.clock for warp in self.warps if warp.rank == rank], 0))


def _swizzled(at, span):
    return at ^ (at >> 7 & span // _CHUNK - 1) << 4


@functools.cache
def _matrix_offsets(rows, itemsize, span, leading, stride, is_transposed):
    """Of each byte of a matrix of (m or n, k), by the ISA's canonical layouts."""
    row, k, byte = np.ogrid[:rows, : 32 // itemsize, :itemsize]
    if is_transposed:
        return row * itemsize // span * leading + row * itemsize % span + k // 8 * stride + k % 8 * span + byte
    return row // 8 * stride + row % 8 * span + k * itemsize + byte


def _fragment(registers, each, is_b=False):
    """The row and the k of each lane's items of A, or their column and k of B, at `each` items to a register."""
    lane, register, item = np.ogrid[:_WARP, :registers, :each]
    down, along = (0, register) if is_b else (register % 2, register // 2)
    return tuple(np.broadcast_arrays(lane // 4 + 8 * down, lane % 4 * each + item + 4 * each * along))


def _sums_of(matrix):
    """As the accumulator's registers hold them."""
    rows, columns = matrix.shape
    return matrix.reshape(rows // 8, 8, columns // 8, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, _WARP)


class _Warp:
    """An instruction has a method of its name. One that may wait is a generator."""

    def __init__(self, cluster, first, rank, number):
        self.cluster, self.rank, self.number, self.shared = cluster, rank, number, cluster.memories[rank]
        self.is_early, self.agent, self.clock = cluster.starts_early, next(cluster.agents), new_clock()
        self.copies, self.puts, self.products = (Queue(next(cluster.agents), flag) for flag in (False, True, True))
        self.tick()
        self.fenced, self.phase = new_clock(), 0  # what a relaxed arrival releases, and how many it has made
        self.in_products, self.unfenced = {}, set()  # registers: by their last group; used since wgmma.fence
        self.unwritten = set()  # global addresses that its bulk stores may not have reached
        self.active = self.mask = number * _WARP + _LANES < cluster.entry.threads
        known = {name: place for place, name in enumerate(cluster.arguments)}
        known |= {"%tid.x": number * _WARP + _LANES, "%laneid": _LANES, "%ctaid.x": first + rank}
        known["%cluster_ctarank"] = rank
        known |= dict.fromkeys(("lds", "global_smem"), SharedMemory.START)
        self.registers = defaultdict(lambda: _literal("0xA5A5A5A5A5A5A5A5"))
        self.registers.update((name, np.full(_WARP, value, _U64)) for name, value in known.items())

    def run(self):
        """Lanes that have branched apart go on from the earliest place, until they meet."""
        code, self.place, self.parked = self.cluster.entry.code, 0, {}
        while self.place < len(code):
            self.active = self.active | self.parked.pop(self.place) if self.place in self.parked else self.active
            each, self.mask = code[self.place], self.active
            self.place, self.cluster.progress = self.place + 1, self.cluster.progress + 1
            if each.guard:
                self.mask = self.mask & (self.get(each.guard, _PRED) != each.is_negated)
            self.is_whole = self.mask.all()
            try:
                if self.is_whole or self.mask.any():
                    yield from self.execute(each) or ()
            except Fault as fault:
                raise Fault(f"{fault}, in warp {self.number}: {each.text[:200]}") from None

    def execute(self, each):
        if each.name != "wgmma":
            demand(self.in_products.keys().isdisjoint(each.registers), "a running product's register is used")
            self.unfenced |= each.registers
        if each.name == "mov" and list in map(type, each.operands):
            return self.move_parts(TYPES[each.words[0]], *each.operands)
        if each.scalar:
            types, function = each.scalar
            return self.set(each.operands[0], function(*map(self.get, each.operands[1:], types)))
        demand(self.is_whole or "aligned" not in each.words, "some lanes miss an aligned instruction")
        return getattr(self, "_" + each.name)(each.words, *each.operands)

    def until(self, is_done):
        while not is_done():
            yield True

    def tick(self):
        self.clock[0, self.agent] += 1

    @property
    def now(self):
        return self.agent, self.clock[0, self.agent], self.clock

    # Registers

    def get(self, name, dtype):
        bits = _literal(name) if name[0] in "-0123456789" else self.registers[name]
        return bits != 0 if dtype == _PRED else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, name, value):
        bits = (value if value.dtype.kind in "biu" else value.view(f"u{value.itemsize}")).astype(_U64)
        self.registers[name] = bits if self.is_whole else np.where(self.mask, bits, self.registers[name])

    def uniform(self, name, dtype=_U64):
        values = self.get(name, dtype)[self.mask]
        demand((values == values[0]).all(), "the lanes disagree about an operand")
        return int(values[0])

    def gather(self, names, dtype):
        return np.stack([self.get(name, dtype) for name in ([names] if type(names) is str else names)], 1)

    def scatter(self, names, values):
        for name, column in zip([names] if type(names) is str else names, values.T, strict=True):
            self.set(name, column)

    def move_parts(self, dtype, to, source):
        of_source, of_result = (f"u{dtype.itemsize // (len(x) if type(x) is list else 1)}" for x in (source, to))
        self.scatter(to, self.gather(source, np.dtype(of_source)).view(of_result))

    # Control

    def _bra(self, words, label):
        target = min(self.cluster.entry.labels[label], key=lambda place: abs(place - self.place))
        staying = self.active & ~self.mask
        demand("uni" not in words or not staying.any(), "a uniform branch diverges")
        for place, lanes in ((self.place, staying), (target, self.mask)):
            if lanes.any():
                self.parked[place] = self.parked.get(place, False) | lanes
        self.place = min(self.parked)
        self.active = self.parked.pop(self.place)

    def _ret(self, words):
        demand(not self.parked, "lanes are left behind")
        self.cluster.barrier.last_phases.append(self.phase)

    def _prefetch(self, words, address):
        pass

    def _griddepcontrol(self, words):
        self.is_early &= "wait" not in words

    def members(self, name):
        demand(self.uniform(name, _U32) == (self.mask << _LANES).sum(), "the mask is not that of the running lanes")

    def _elect(self, words, results, members):
        self.members(members)
        self.set(results.partition("|")[2], self.mask.argmax() == _LANES)

    def _shfl(self, words, to, value, lane, clamp, members):
        self.members(members)
        lane = self.get(lane, _S32) & _WARP - 1
        self.set(to, self.get(value, _U32)[{"idx": lane, "bfly": lane ^ _LANES}[words[1]]])

    def meet(self, barrier, phase):
        yield from self.until(lambda: barrier.has_all(phase))
        self.clock = np.max([self.clock, *barrier.gathered[phase]], 0)

    def _setmaxnreg(self, words, count):
        """A warp gets only the registers that others have given back."""
        more = int(count) - self.cluster.entry.registers
        demand(more > 0 if "inc" in words else more < 0, "a count of registers moves the wrong way")
        yield from self.until(lambda: self.cluster.spare_registers[self.rank] >= more)
        self.cluster.spare_registers[self.rank] -= more

    def _bar(self, words, operand, threads=None):
        if "warp" in words:
            return self.members(operand)
        demand(not self.parked, "some lanes miss a barrier")
        count = -(-int(threads or self.cluster.entry.threads) // _WARP)
        barrier = self.cluster.barriers.setdefault((self.rank, operand), Barrier(count))
        demand(barrier.count == count, "warps disagree about a barrier's count")
        phase = barrier.arrive(self.clock)
        self.tick()
        return self.meet(barrier, phase)

    def _barrier(self, words, *operands):
        if "cluster" not in words:
            return self._bar(words, *operands)
        if "wait" in words:
            return self.meet(self.cluster.barrier, self.phase)
        self.phase += 1
        self.cluster.barrier.gathered[self.phase].append((self.fenced if "relaxed" in words else self.clock).copy())
        return self.tick()

    def _fence(self, words):
        if "proxy" in words:
            self.clock[1] = self.clock[0]
        else:
            self.fenced = self.clock.copy()
        self.tick()

    # Memory

    def addresses(self, address, size, dtype=_U32):
        """Of each byte, for each running lane."""
        first = (self.get(address[0], dtype).astype(np.int64) + address[1])[self.mask]
        demand(not (first % size).any(), "a misaligned access")
        return first[:, None] + np.arange(size)

    def in_global(self, at):
        demand(not self.is_early, "global memory is used before the previous kernel has ended")
        memory, offset = self.cluster.machine.locate(int(at.flat[0]))
        at = at - at.flat[0] + offset
        demand(at.min() >= 0 and at.max() < len(memory), "an access outside its allocation")
        return memory, at

    def _ld(self, words, to, address):
        dtype, count = TYPES[words[-1]], len(to) if type(to) is list else 1
        found = np.zeros((_WARP, count * dtype.itemsize), _U8)
        if "param" in words:
            found[:] = np.frombuffer(self.cluster.arguments[address[0]], _U8)
        elif "global" in words:
            memory, at = self.in_global(self.addresses(address, found.shape[1], _U64))
            found[self.mask] = memory[at]
        else:
            ranks, at = np.divmod(self.addresses(address, found.shape[1]), 1 << _RANK_SHIFT)
            ranks = ranks[:, 0] if "shared::cluster" in words else np.full(len(at), self.rank)
            for rank in set(ranks):
                found[_LANES[self.mask][ranks == rank]] = self.cluster.memories[rank].read(at[ranks == rank], *self.now)
        self.scatter(to, found.view(dtype))

    def _mapa(self, words, to, address, rank):
        self.set(to, self.get(address, _U32) | self.get(rank, _U32) << _RANK_SHIFT)

    def _st(self, words, address, source):
        values = self.gather(source, TYPES[words[-1]])[self.mask].view(_U8)
        if "global" in words:
            memory, at = self.in_global(self.addresses(address, values.shape[1], _U64))
            memory[at] = values
        else:
            self.shared.write(self.addresses(address, values.shape[1]), values, *self.now)

    def _atom(self, words, to, address, *operands):
        dtype, function = TYPES[words[-1]], _ATOMICS[words[-2]]
        rounded = flushed if dtype == _F32 else np.asarray
        memory, places = self.in_global(self.addresses(address, dtype.itemsize, _U64))
        old, given = np.zeros(_WARP, dtype), rounded(self.gather(list(operands), dtype))
        for lane, at in zip(_LANES[self.mask], places, strict=True):
            (old[lane],) = memory[at].view(dtype)
            memory[at] = rounded(np.array([function(rounded(old[lane]), *given[lane])], dtype)).view(_U8)
        self.set(to, old)

    def _red(self, words, *operands):
        self._atom(words, "_", *operands)

    def matrix_rows(self, address, count):
        return self.addresses(address, _CHUNK)[: 8 * count]

    def _ldmatrix(self, words, to, address):
        matrices = self.shared.read(self.matrix_rows(address, len(to)), *self.now).view("u2").reshape(-1, 8, 8)
        matrices = np.ascontiguousarray(matrices.mT if "trans" in words else matrices)
        self.scatter(to, matrices.view(_U32).reshape(-1, _WARP).T)

    def _stmatrix(self, words, address, source):
        matrices = np.ascontiguousarray(self.gather(source, _U32).T).view("u2").reshape(-1, 8, 8)
        rows = np.ascontiguousarray(matrices.mT if "trans" in words else matrices).view(_U8).reshape(-1, _CHUNK)
        self.shared.write(self.matrix_rows(address, len(source)), rows, *self.now)

    # Asynchronous copies

    def mbarrier_at(self, address, rank=None, by_copy=False):
        """A copy uses its mbarrier when it ends, not when it starts."""
        at, rank = self.addresses(address, 8)[0] % (1 << _RANK_SHIFT), self.rank if rank is None else rank
        found = self.cluster.mbarriers[rank, at[0]]
        demand(found.count, "an mbarrier is used while it is not valid")
        self.cluster.memories[rank].read(at, *((found.agent, found.step, self.clock) if by_copy else self.now))
        return found

    def _mbarrier(self, words, *operands):
        address, *numbers = operands[type(operands[0]) is str :]
        if words[0] == "try_wait":
            found, parity = self.mbarrier_at(address), self.uniform(numbers[0], _U32)
            demand(parity < 2, "a parity is neither 0 nor 1")
            yield from self.until(lambda: found.phase % 2 != parity)
            self.clock = np.maximum(self.clock, found.released)
            self.set(operands[0], self.mask)
            return
        if words[0] == "arrive":
            for rank in self.addresses(address, 8)[:, 0] >> _RANK_SHIFT:
                found = self.mbarrier_at(address, rank if "shared::cluster" in words else None)
                found.gathering = np.maximum(found.gathering, self.clock)
                found.advance(1, self.uniform(numbers[0]) if "expect_tx" in words else 0)
            self.tick()
            return
        at = self.addresses(address, 8)[0]
        if words[0] == "init":
            self.cluster.mbarriers[self.rank, at[0]].open(self.uniform(numbers[0]))
        else:
            self.mbarrier_at(address).count = None
        self.shared.write(at, ~self.shared.bytes[at], *self.now)

    def _cp(self, words, *operands):
        queue = self.puts if "bulk" in words else self.copies
        if "commit_group" in words:
            queue.step += 1
        elif "wait_group" in words:
            queue.wait(self.clock, int(operands[0]))
            if "bulk" in words and "read" not in words and operands[0] == "0":
                self.unwritten.clear()
        elif "bulk" in words:
            demand(self.mask.sum() == 1, "several lanes start one copy")
            (self.bulk_store if "bulk_group" in words else self.bulk_load)(*operands)
        else:
            to, source, size, taken = operands
            at, running = self.addresses(to, int(size, 0)), self.mask
            values, self.mask = np.zeros((_WARP, at.shape[1]), _U8), running & (self.get(taken, _U32) > 0)
            if self.mask.any():
                memory, places = self.in_global(self.addresses(source, at.shape[1], _U64))
                values[self.mask] = memory[places]
            self.shared.write(at, values[running], queue.agent, queue.step, self.clock)

    def box(self, place, box, granule):
        """Each byte's address in shared memory and in global, and whether the array has any of its granule."""
        array = self.cluster.machine.tensor_map(list(self.cluster.arguments.values())[self.uniform(box[0])])
        first, start = [self.uniform(name, _S32) for name in box[1]], int(self.addresses(place, 128)[0, 0])
        demand(len(first) == len(array.box), "a box has the wrong rank")
        demand(first[0] * array.itemsize % _CHUNK == 0, "a box is not aligned to 16 bytes")
        *outer, inner = np.indices((*array.box[:0:-1], array.box[0] * array.itemsize), sparse=True)
        at = inner + first[0] * array.itemsize
        is_inside = (at >= 0) & (at // granule * granule < array.extents[0] * array.itemsize)
        for index, offset, extent, stride in zip(outer[::-1], first[1:], array.extents[1:], array.strides, strict=True):
            at, is_inside = (
                at + (index + offset) * stride,
                is_inside & (index + offset >= 0) & (index + offset < extent),
            )
        return _swizzled(start + np.arange(at.size), array.span), array.address + at.ravel(), is_inside.ravel()

    def bulk_load(self, to, box, signal, receivers=None):
        places, at, is_inside = self.box(to, box, 1)
        values = np.zeros(len(at), _U8)
        if is_inside.any():
            memory, at = self.in_global(at[is_inside])
            values[is_inside] = memory[at]
        for rank, memory in enumerate(self.cluster.memories):
            if self.uniform(receivers) >> rank & 1 if receivers else rank == self.rank:
                found = self.mbarrier_at(signal, rank, by_copy=True)
                memory.write(places, values, found.agent, found.step, self.clock, is_async=True)
                found.advance(nbytes=-len(values))

    def bulk_store(self, box, source):
        """The hardware writes whole chunks, though the ISA does not say so."""
        places, at, is_inside = self.box(source, box, _CHUNK)
        values = self.shared.read(places, self.puts.agent, self.puts.step, self.clock, is_async=True)
        chunks = at[is_inside][::_CHUNK].tolist()
        demand(self.unwritten.isdisjoint(chunks), "two copies to one place, with nothing that orders them")
        self.unwritten.update(chunks)
        if chunks:
            memory, at = self.in_global(at[is_inside])
            memory[at] = values[is_inside]

    # Products

    def matrix_in_registers(self, names, dtype, is_b=False):
        items = self.gather(names, _U64 if dtype.itemsize == 8 else _U32).view(dtype).reshape(_WARP, len(names), -1)
        rows, ks = _fragment(*items.shape[1:], is_b)
        matrix = np.zeros((rows.max() + 1, ks.max() + 1))
        matrix[rows, ks] = items
        return matrix

    def matrix_in_shared(self, descriptor, rows, dtype, is_transposed):
        bits = self.uniform(descriptor)
        demand(not bits & ~0xC0003FFF_3FFF3FFF, "a matrix descriptor has stray bits")
        start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        span = _SPANS[bits >> 62]
        offsets = _matrix_offsets(rows.stop, dtype.itemsize, span, leading, stride, is_transposed)[rows]
        found = self.shared.read(
            _swizzled(start + offsets, span), self.products.agent, self.products.step, self.clock, True
        )
        return found.view(dtype)[..., 0].astype(np.float64)

    def accumulate(self, to, a, b, addends, dtype):
        sums = _sums_of(a @ b.T).T + (self.gather(addends, dtype) if addends else 0)
        self.scatter(to, (sums.astype(np.int64) if dtype.kind == "i" else sums).astype(dtype))

    def _mma(self, words, to, a, b, c):
        total, of_a, of_b = (TYPES[word] for word in words[-4:-1])
        self.accumulate(to, self.matrix_in_registers(a, of_a), self.matrix_in_registers(b, of_b, True), c, total)

    def _wgmma(self, words, *operands):
        if words[0] == "fence":
            self.unfenced.clear()
        elif words[0] == "commit_group":
            self.products.step += 1
        elif words[0] == "wait_group":
            self.products.wait(self.clock, int(operands[0]))
            done = self.clock[0, self.products.agent]
            self.in_products = {name: step for name, step in self.in_products.items() if step > done}
        else:
            self.multiply(*words[-4:], *operands)

    def multiply(self, shape, total, of_a, of_b, to, a, b, keeps, scale_a, scale_b, *transposes):
        is_transposed = [False, False, *map(int, transposes)][-2:]
        used = [*to, *a] if type(a) is list else to
        demand(self.unfenced.isdisjoint(used), "a product's register is used after wgmma.fence")
        self.in_products.update(dict.fromkeys(used, self.products.step))
        if type(a) is list:
            left = self.matrix_in_registers(a, TYPES[of_a])
        else:
            first = self.number % 4 * 16
            left = self.matrix_in_shared(a, slice(first, first + 16), TYPES[of_a], is_transposed[0])
        right = self.matrix_in_shared(b, slice(int(re.search(r"n(\d+)", shape)[1])), TYPES[of_b], is_transposed[1])
        self.accumulate(to, left * int(scale_a), right * int(scale_b), self.uniform(keeps) and to, TYPES[total])
