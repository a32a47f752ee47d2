"""One lane program as a PTX entry. A value is a list of registers: one for a scalar, and one a word for a vector."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Buffer, Node, Region
from rocroller.ir.plan import TENSOR_MAP_BYTES, Scalar, TensorMap
from rocroller.ir.producers import computing_part
from rocroller.nvptx.arithmetic import register_type, spelling
from rocroller.nvptx.registers import register_directives
from rocroller.nvptx.targets import TYPE_NAMES, WAVE

_PREFIXES = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%d"}
_ATOMICS = {"exchange": "exch.{b}", "cas": "cas.{b}", "and": "and.{b}", "or": "or.{b}", "xor": "xor.{b}"}
Registers = list[str]


def braced(registers: Sequence[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def _moved(value: Node) -> str:
    """The type of a load or a store."""
    return f"v{value.shape[0]}.b32" if value.shape else f"b{8 * value.dtype.itemsize}"


class KernelPrinter:
    """Each operation that is not elementwise has a method of its name."""

    def __init__(self, kernel: Node) -> None:
        self.kernel, self.launch = kernel, computing_part(kernel)
        self.region = kernel.regions[0]
        self.lines: list[str] = []
        self.counts: Counter[str] = Counter()
        self.registers: dict[Node, Registers] = {}
        self.pointers: dict[Buffer | TensorMap, str] = {}
        self.preamble: list[str] = []
        self.known: dict[str, str] = {}  # registers that the preamble sets
        self.before_waiting: list[str] = []  # printed before the next barrier or change of control
        self.labels = 0
        self.used = {arg for node in self.region.walk() for arg in node.args}
        self.used.update(value for node in self.region.walk() for region in node.regions for value in region.yields)

    def text(self, starts_early: bool) -> str:
        """With `starts_early`, as on sm_90, it may be launched before the stream's previous kernel has ended."""
        launch, parameters = self.launch, []
        for place, argument in enumerate(launch.arguments):
            name = f"argument{place}"
            if isinstance(argument, Scalar):
                parameters.append(f"  .param .{register_type(argument.dtype)} {name}")
                continue
            pointer = self.pointers[argument] = self.new("b64")
            if isinstance(argument, Buffer):
                parameters.append(f"  .param .b64 {name}")
                self.preamble += f"ld.param.b64 {pointer}, [{name}];", f"cvta.to.global.u64 {pointer}, {pointer};"
            else:
                parameters.append(f"  .param .align 64 .b8 {name}[{TENSOR_MAP_BYTES}]")
                self.preamble += f"mov.b64 {pointer}, {name};", f"cvta.param.u64 {pointer}, {pointer};"
                self.preamble.append(f"prefetch.tensormap [{pointer}];")
        self.shared = self.new("b32")
        self.lines.append(f"mov.u32 {self.shared}, lds;")
        self.lines += ["griddepcontrol.wait;"] * starts_early
        self.run_kernel()
        declarations = [f".reg .{kind} {_PREFIXES[kind]}<{count}>;" for kind, count in self.counts.items()]
        head = "\n".join([f".visible .entry {launch.kernel}(", ",\n".join(parameters), ")", *self.directives(), "{"])
        return "\n  ".join([head, *declarations, *self.preamble, *self.lines, "ret;"]) + "\n}\n"

    def directives(self) -> list[str]:
        clustered = [f".reqnctapercluster {self.launch.cluster}"] * (self.launch.cluster > 1)
        registers = register_directives(self.region, self.launch)
        return [f".reqntid {self.kernel.attrs['launch'].workgroup}", *clustered, *registers]

    def run_kernel(self) -> None:
        self.run(self.region)

    def new(self, kind: str) -> str:
        self.counts[kind] += 1
        return f"{_PREFIXES[kind]}{self.counts[kind] - 1}"

    def like(self, value: Node) -> Registers:
        return [self.new(register_type(value.dtype)) for _ in range(value.shape[0] if value.shape else 1)]  # type: ignore[arg-type]

    def define(self, node: Node) -> str:
        registers = self.registers[node] = self.like(node)
        return braced(registers) if node.shape else registers[0]

    def of(self, node: Node) -> str:
        return braced(self.registers[node]) if node.shape else self.registers[node][0]

    def run(self, region: Region) -> None:
        registers = self.registers
        for node in region.body:
            if node.op.arity:
                form = spelling(node.op, node.args[-1].dtype, node.dtype)
                self.lines.append(form.format(self.define(node), *[registers[arg][0] for arg in node.args]))
            else:
                if node.regions or node.op is ops.BARRIER:
                    self.settle()
                getattr(self, "_" + node.op.name)(node)
        self.settle()

    def settle(self) -> None:
        self.lines += self.before_waiting
        self.before_waiting = []

    # Values

    def _constant(self, node: Node) -> None:
        bits = dtypes.bits_of(node.attrs["value"], node.dtype)
        self.lines.append(f"mov.{register_type(node.dtype)} {self.define(node)}, {bits:#x};")

    def _argument(self, node: Node) -> None:
        self.lines.append(f"ld.param.{register_type(node.dtype)} {self.define(node)}, [argument{node.attrs['index']}];")

    def _workgroup_id(self, node: Node) -> None:
        self.lines.append(f"mov.u32 {self.define(node)}, %ctaid.x;")

    def _workitem_id(self, node: Node) -> None:
        self.lines.append(f"mov.u32 {self.define(node)}, %tid.x;")

    def _vector(self, node: Node) -> None:
        words = self.registers[node] = []
        for arg in node.args:
            if arg.dtype.itemsize == 8:
                words += self.new("b32"), self.new("b32")
                self.lines.append(f"mov.b64 {braced(words[-2:])}, {self.of(arg)};")
            else:
                words.append(self.of(arg))

    def _extract(self, node: Node) -> None:
        words = self.registers[node.args[0]][node.attrs["word"] :]
        if node.dtype.itemsize == 8:
            self.lines.append(f"mov.b64 {self.define(node)}, {braced(words[:2])};")
        else:
            self.registers[node] = words[:1]

    def _pack(self, node: Node) -> None:
        items = [self.of(arg) for arg in node.args]
        if len(items) == 4:
            halves = self.new("b32"), self.new("b32")
            self.lines += [f"mov.b32 {half}, {braced(items[2 * n : 2 * n + 2])};" for n, half in enumerate(halves)]
            self.lines.append(f"prmt.b32 {self.define(node)}, {halves[0]}, {halves[1]}, 0x6420;")
        elif all(arg.op is ops.CAST and arg.args[0].dtype == dtypes.float32 for arg in node.args):
            low, high = (self.of(arg.args[0]) for arg in node.args)
            self.lines.append(f"cvt.rn.{TYPE_NAMES[node.args[0].dtype]}x2.f32 {self.define(node)}, {high}, {low};")
        else:
            self.lines.append(f"mov.b32 {self.define(node)}, {braced(items)};")

    def _unpack(self, node: Node) -> None:
        byte, halves = node.attrs["item"] * node.dtype.itemsize, [self.new("b16"), self.new("b16")]
        self.lines.append(f"mov.b32 {braced(halves)}, {self.of(node.args[0])};")
        self.registers[node] = [halves[byte // 2]]
        if byte % 2:
            self.lines.append(f"shr.u16 {self.define(node)}, {halves[byte // 2]}, 8;")

    # Across lanes

    def _mma(self, node: Node) -> None:
        instruction = node.attrs["instruction"]
        operands = [self.registers[arg] for arg in node.args]
        results = self.registers[node] = self.like(node)
        if instruction.operand != dtypes.float64:
            self.lines.append(f"{instruction.name} {', '.join(map(braced, (results, *operands)))};")
            return
        sums = [self.new("b64") for _ in results[::2]]
        self.lines += [f"mov.b64 {x}, {braced(operands[2][2 * n : 2 * n + 2])};" for n, x in enumerate(sums)]
        self.lines.append(f"{instruction.name} {', '.join(map(braced, (sums, *operands[:2], sums)))};")
        self.lines += [f"mov.b64 {braced(results[2 * n : 2 * n + 2])}, {x};" for n, x in enumerate(sums)]

    def _shuffle_xor(self, node: Node) -> None:
        self.shuffle(node, "bfly", str(node.attrs["mask"]))

    def _shuffle(self, node: Node) -> None:
        self.shuffle(node, "idx", self.of(node.args[1]))

    def shuffle(self, node: Node, mode: str, lane: str) -> None:
        members = "0xffffffff"
        if last := self.launch.workgroup % WAVE:  # the last wave is not whole
            members, thread, is_whole = self.new("b32"), self.new("b32"), self.new("pred")
            self.lines += (
                f"mov.u32 {thread}, %tid.x;",
                f"setp.lt.u32 {is_whole}, {thread}, {self.launch.workgroup - last};",
                f"selp.b32 {members}, 0xffffffff, {(1 << last) - 1:#x}, {is_whole};",
            )
        self.lines.append(f"shfl.sync.{mode}.b32 {self.define(node)}, {self.of(node.args[0])}, {lane}, 31, {members};")

    def _barrier(self, node: Node) -> None:
        if "pending" in node.attrs:
            self.await_copies(node.attrs["pending"][1])
        members = f", {self.launch.workgroup}" * ("producers" in self.kernel.attrs)
        self.lines.append(f"bar.sync 0{members};")

    def await_copies(self, groups: int) -> None:
        self.lines.append(f"cp.async.wait_group {groups};")

    # Memory

    def global_address(self, node: Node) -> tuple[str, str]:
        """An access's guard and address."""
        uniform, varying, active = node.args[:3]
        address, wide = self.pointers[node.attrs["buffer"]], self.new("b64")
        for part in (varying, uniform):  # ptxas hoists the first sum out of loops
            if part.op is not ops.CONSTANT or part.attrs["value"]:
                offset, total = self.of(part), self.new("b64")
                if part.dtype == dtypes.int32:
                    offset, wide = wide, self.new("b64")
                    self.lines.append(f"cvt.u64.u32 {offset}, {self.of(part)};")
                self.lines.append(f"add.u64 {total}, {address}, {offset};")
                address = total
        guard = "" if active.op is ops.CONSTANT and active.attrs["value"] else f"@{self.of(active)} "
        return guard, f"[{address}+{node.attrs['immediate']}]"

    def cleared(self, node: Node, guard: str) -> str:
        result = self.define(node)
        self.lines += [f"mov.{register_type(node.dtype)} {x}, 0;" for x in self.registers[node] if guard]
        return result

    def _global_load(self, node: Node) -> None:
        guard, address = self.global_address(node)
        result = self.cleared(node, guard)
        self.lines.append(f"{guard}ld.global.{_moved(node)} {result}, {address};")

    def _global_store(self, node: Node) -> None:
        guard, address = self.global_address(node)
        self.lines.append(f"{guard}st.global.{_moved(node.args[3])} {address}, {self.of(node.args[3])};")

    def _global_atomic(self, node: Node) -> None:
        guard, address = self.global_address(node)
        kind, dtype = node.attrs["kind"], node.dtype
        name = TYPE_NAMES[dtypes.uint64 if kind == "add" and dtype == dtypes.int64 else dtype]
        operation = _ATOMICS.get(kind, kind + ".{t}").format(b=register_type(dtype), t=name)
        operands = ", ".join(self.of(arg) for arg in node.args[:2:-1])  # what is expected comes first
        if node in self.used or kind in ("exchange", "cas"):
            result = self.cleared(node, guard)
            self.lines.append(f"{guard}atom.relaxed.gpu.global.{operation} {result}, {address}, {operands};")
        else:
            self.lines.append(f"{guard}red.relaxed.gpu.global.{operation} {address}, {operands};")

    def shared_address(self, node: Node) -> str:
        address = self.new("b32")
        self.lines.append(f"add.u32 {address}, {self.shared}, {self.of(node.args[0])};")
        return f"[{address}+{node.attrs['immediate']}]"

    def _shared_load(self, node: Node) -> None:
        read, address = node.attrs["instruction"], self.shared_address(node)
        self.lines.append(f"{read.name if read else 'ld.shared.' + _moved(node)} {self.define(node)}, {address};")

    def _cluster_load(self, node: Node) -> None:
        address = self.new("b32")
        self.lines += (
            f"add.u32 {address}, {self.shared}, {self.of(node.args[0])};",
            f"mapa.shared::cluster.u32 {address}, {address}, {self.of(node.args[1])};",
            f"ld.shared::cluster.b32 {self.define(node)}, [{address}+{node.attrs['immediate']}];",
        )

    def _cluster_barrier(self, node: Node) -> None:
        """A full release would wait for global memory too."""
        relaxed = "fence.release.sync_restrict::shared::cta.cluster;", "barrier.cluster.arrive.relaxed.aligned;"
        self.lines += ("barrier.cluster.arrive.aligned;",) if node.attrs["orders_global"] else relaxed
        self.lines.append("barrier.cluster.wait.aligned;")

    def _shared_store(self, node: Node) -> None:
        address = self.shared_address(node)
        self.lines.append(f"st.shared.{_moved(node.args[1])} {address}, {self.of(node.args[1])};")

    def _global_to_shared(self, node: Node) -> None:
        (_, source), to, size = self.global_address(node), self.new("b32"), self.new("b32")
        active, first, own = map(self.of, node.args[2:])
        self.lines += f"add.u32 {to}, {self.shared}, {own};", f"add.u32 {to}, {to}, {first};"
        self.lines += f"selp.u32 {size}, 16, 0, {active};", f"cp.async.cg.shared.global [{to}], {source}, 16, {size};"
        self.lines += ["cp.async.commit_group;"] * node.attrs["ends_group"]

    # Control flow

    def label(self) -> str:
        self.labels += 1
        return f"L{self.labels}"

    def assign(self, variables: Sequence[Node], values: Sequence[Node]) -> None:
        """All at once: a value may be one of the variables."""
        moves = [
            (register_type(variable.dtype), to, source)
            for variable, value in zip(variables, values, strict=True)
            for to, source in zip(self.registers[variable], self.registers[value], strict=True)
            if to != source
        ]
        changed = {to for _, to, _ in moves}
        saved = {source: self.new(kind) for kind, _, source in moves if source in changed}
        self.lines += [f"mov.{kind} {saved[source]}, {source};" for kind, _, source in moves if source in saved]
        self.lines += [f"mov.{kind} {to}, {saved.get(source, source)};" for kind, to, source in moves]

    def _while(self, node: Node) -> None:
        region, top, end = node.regions[0], self.label(), self.label()
        for param, result in zip(region.params, node.results, strict=True):
            self.registers[param] = self.registers[result] = self.like(param)
        self.assign(region.params, node.args[1:])
        self.lines += f"@!{self.of(node.args[0])} bra.uni {end};", f"{top}:"
        self.run(region)
        self.assign(region.params, region.yields[1:])
        self.lines += f"@{self.of(region.yields[0])} bra.uni {top};", f"{end}:"

    def _branch(self, node: Node) -> None:
        otherwise, end = self.label(), self.label()
        self.registers.update((result, self.like(result)) for result in node.results)
        self.lines.append(f"@!{self.of(node.args[0])} bra.uni {otherwise};")
        for region, after in zip(node.regions, (f"bra.uni {end};\n  {otherwise}:", f"{end}:"), strict=True):
            self.run(region)
            self.assign(node.results, region.yields)
            self.lines.append(after)
