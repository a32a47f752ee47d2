"""sm_90's asynchronous units: warpgroup products, and the tensor memory accelerator with its barriers."""

from __future__ import annotations

from itertools import product

from rocroller.ir import ops
from rocroller.ir.layouts import Arrangement
from rocroller.ir.nodes import Node
from rocroller.ir.target import GroupScheme
from rocroller.nvptx.printer import KernelPrinter, braced
from rocroller.nvptx.targets import TYPE_NAMES

OPERATIONS = frozenset({ops.GROUP_MMA, ops.BULK_LOAD})
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_UNIT = 16  # bytes: what a matrix descriptor counts in


class AsynchronousPrinter(KernelPrinter):
    def _shared_store(self, node: Node) -> None:
        super()._shared_store(node)
        self.before_waiting = ["fence.proxy.async.shared::cta;"]  # the units do not see plain stores without it

    def first_thread(self, active: Node | None = None) -> str:
        thread, guard = self.new("b32"), self.new("pred")
        also = (".and", f", {self.of(active)}") if active else ("", "")
        self.lines += f"mov.u32 {thread}, %tid.x;", f"setp.eq{also[0]}.u32 {guard}, {thread}, 0{also[1]};"
        return f"@{guard} "

    def in_shared(self, offset: Node) -> str:
        address = self.new("b32")
        self.lines.append(f"add.u32 {address}, {self.shared}, {self.of(offset)};")
        return address

    # Copies

    def _signals(self, node: Node) -> None:
        guard, is_opening = self.first_thread(), node.attrs["is_opening"]
        for address in node.attrs["addresses"]:
            place = f"shared::cta.b64 [{self.shared}+{address}]"
            self.lines.append(f"{guard}mbarrier.init.{place}, 1;" if is_opening else f"{guard}mbarrier.inval.{place};")
        if is_opening:
            self.lines.append(f"{guard}fence.proxy.async;")

    def _bulk_load(self, node: Node) -> None:
        array, arrangement = node.attrs["array"], node.attrs["arrangement"]
        guard, to, signal = self.first_thread(node.args[0]), self.in_shared(node.args[1]), self.in_shared(node.args[2])
        itemsize, (along, *others) = array.buffer.dtype.itemsize, map(self.of, node.args[3:])
        described = self.pointers[array]
        self.lines.append(
            f"{guard}mbarrier.arrive.expect_tx.shared::cta.b64 _, [{signal}], {arrangement.size * itemsize};"
        )
        for first in range(0, arrangement.shape[arrangement.order[0]], arrangement.span):
            start = self.new("b32")
            self.lines += (
                f"add.s32 {start}, {along}, {first};",
                f"{guard}cp.async.bulk.tensor.{len(array.box)}d.shared::cluster.global.mbarrier::complete_tx::bytes "
                f"[{to}+{first * array.box[1] * itemsize}], [{described}, {braced([start, *others])}], [{signal}];",
            )

    def _await_signal(self, node: Node) -> None:
        signal, again, is_done = self.in_shared(node.args[0]), self.label(), self.new("pred")
        wait = f"mbarrier.try_wait.parity.shared::cta.b64 {is_done}, [{signal}], {self.of(node.args[1])};"
        self.lines += f"{again}:", wait, f"@!{is_done} bra {again};"

    # Products

    def descriptors(self, node: Node, place: int, count: int, extent: int) -> list[list[str]]:
        """An operand's, for each of a group's `count` parts of `extent` rows or columns, and each step along k."""
        scheme: GroupScheme = node.attrs["scheme"]
        arrangement: Arrangement = node.attrs["arrangements"][place]
        instruction, itemsize = scheme.instruction, scheme.instruction.operand.itemsize

        def units(outer: int, k: int) -> int:
            return int(arrangement.offset((k, outer) if place else (outer, k))) * itemsize // _UNIT

        span = arrangement.span * itemsize
        panel = arrangement.shape[arrangement.order[1]] * span
        upper = 8 * span // _UNIT | _SWIZZLE_MODES[span] << 30
        low, group = self.new("b32"), self.new("b32")
        self.lines.append(f"bfe.u32 {low}, {self.in_shared(node.args[place])}, 4, 14;")
        if scheme.groups[place] > 1:
            self.lines += (
                f"{'div' if place else 'rem'}.u32 {group}, {self.group_number(instruction.threads)}, {scheme.groups[0]};",
                f"mad.lo.u32 {low}, {group}, {units(count * extent, 0)}, {low};",
            )
        descriptors = [[self.new("b64") for _ in range(scheme.steps)] for _ in range(count)]
        for part, k in product(range(count), range(scheme.steps)):
            word, offset = self.new("b32"), units(part * extent, k * instruction.depth) + (panel // _UNIT << 16)
            self.lines += (
                f"add.u32 {word}, {low}, {offset};",
                f"mov.b64 {descriptors[part][k]}, {{{word}, {upper:#x}}};",
            )
        return descriptors

    def group_number(self, threads: int) -> str:
        """The shuffle tells ptxas that it is the same across a warp."""
        if "group" not in self.known:
            group = self.known["group"] = self.new("b32")
            self.preamble += (
                f"mov.u32 {group}, %tid.x;",
                f"div.u32 {group}, {group}, {threads};",
                f"shfl.sync.idx.b32 {group}, {group}, 0, 31, 0xffffffff;",
            )
        return self.known["group"]

    def _group_mma(self, node: Node) -> None:
        scheme: GroupScheme = node.attrs["scheme"]
        instruction, (a, _, c), arrangements = scheme.instruction, node.args, node.attrs["arrangements"]
        right = self.descriptors(node, 1, 1, scheme.columns)[0]
        if arrangements[0]:
            left = self.descriptors(node, 0, scheme.repeats, instruction.rows)
        else:
            words = iter(self.registers[a])
            left = [[braced([next(words) for _ in range(4)]) for _ in right] for _ in range(scheme.repeats)]
        is_zero = c.op is ops.VECTOR and all(x.op is ops.CONSTANT and x.attrs["value"] == 0 for x in c.args)
        sums = self.registers[node] = self.registers[c] if node.attrs["in_place"] else self.like(node)
        if not is_zero:
            self.assign([node], [c])
        item, each = TYPE_NAMES[instruction.operand], len(sums) // scheme.repeats
        name = f"{instruction.name}.m{instruction.rows}n{scheme.columns}k{instruction.depth}.f32.{item}.{item}"
        transposes = "".join(f", {int(x.order[0] == place)}" for place, x in enumerate(arrangements) if x)
        self.lines.append("wgmma.fence.sync.aligned;")
        for k, m in product(range(scheme.steps), range(scheme.repeats)):
            operands = f"{braced(sums[m * each : (m + 1) * each])}, {left[m][k]}, {right[k]}"
            self.lines.append(f"{name} {operands}, {int(k > 0 or not is_zero)}, 1, 1{transposes};")
        self.lines.append("wgmma.commit_group.sync.aligned;")

    def _await_products(self, node: Node) -> None:
        self.lines.append(f"wgmma.wait_group.sync.aligned {node.attrs['pending']};")
