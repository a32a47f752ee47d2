"""sm_90's asynchronous units: warpgroup products, and the tensor memory accelerator with its barriers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import pairwise, product

from rocroller.ir import ops
from rocroller.ir.layouts import Arrangement
from rocroller.ir.nodes import Node, Region
from rocroller.ir.producers import is_producers, producer_part, signal_counts
from rocroller.ir.target import GroupScheme
from rocroller.nvptx.printer import KernelPrinter, braced
from rocroller.nvptx.targets import TYPE_NAMES, WAVE

OPERATIONS = frozenset({ops.GROUP_MMA, ops.BULK_LOAD, ops.BULK_STORE})
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_UNIT = 16  # bytes: what a matrix descriptor counts in
_PROXY_FENCE = "fence.proxy.async.shared::cta;"  # nothing else orders the units' accesses after plain ones
_REGISTERS_AT_LAUNCH, _PRODUCERS_KEEP, _OTHERS_GET = 168, 24, 240  # of each lane, in three groups


class AsynchronousPrinter(KernelPrinter):
    has_read = False  # whether lanes may have read the stage that is released next
    is_producing = False  # whether the producer's part is being printed

    @property
    def producers(self) -> int:
        return int(self.kernel.attrs.get("producers", 0))

    @cached_property
    def is_paired(self) -> bool:
        """Whether workgroups are in clusters of two, whose producers take turns to fetch what both need."""
        return bool(self.producers) and any(node.attrs.get("is_common") for node in self.region.walk())

    def directives(self) -> list[str]:
        resident = self.kernel.attrs.get("resident", 1)
        registers = f".maxnreg {_REGISTERS_AT_LAUNCH}" if self.producers > WAVE else f".minnctapersm {resident}"
        return [*super().directives(), registers, *[".reqnctapercluster 2"] * self.is_paired]

    def run_kernel(self) -> None:
        part = producer_part(self.region) if self.producers else None
        if part is None:
            return self.run(self.region)
        warp, first, test = self.warp_number(), self.launch.workgroup // WAVE, self.new("pred")
        computing, end, trades = self.label(), self.label(), self.producers > WAVE
        self.lines += f"setp.lt.u32 {test}, {warp}, {first};", f"@{test} bra.uni {computing};"
        self.lines += [f"setmaxnreg.dec.sync.aligned.u32 {_PRODUCERS_KEEP};"] * trades
        self.lines += f"setp.gt.u32 {test}, {warp}, {first};", f"@{test} bra.uni {end};"
        if self.is_paired:
            self.has_turn, rank = self.new("pred"), self.new("b32")
            self.lines += f"mov.u32 {rank}, %cluster_ctarank;", f"setp.eq.u32 {self.has_turn}, {rank}, 0;"
        self.is_producing = True
        self.run(part)
        self.is_producing = False
        self.lines += f"bra.uni {end};", f"{computing}:"
        self.lines += [f"setmaxnreg.inc.sync.aligned.u32 {_OTHERS_GET};"] * trades
        self.run(self.region)
        self.lines.append(f"{end}:")

    def _shared_store(self, node: Node) -> None:
        super()._shared_store(node)
        self.before_waiting = [_PROXY_FENCE]

    def await_copies(self, groups: int) -> None:
        super().await_copies(groups)
        self.lines.append(_PROXY_FENCE)

    def _shared_load(self, node: Node) -> None:
        super()._shared_load(node)
        self.has_read = True

    def _while(self, node: Node) -> None:
        if any(x.op is ops.RAISE_SIGNAL for x in node.regions[0].body):  # its trips read the stages that they release
            self.has_read = False
        super()._while(node)

    def warp_number(self) -> str:
        """The shuffle tells ptxas that it is the same across a warp."""
        if "warp" not in self.known:
            warp = self.known["warp"] = self.new("b32")
            self.preamble += (
                f"mov.u32 {warp}, %tid.x;",
                f"shr.u32 {warp}, {warp}, 5;",
                f"shfl.sync.idx.b32 {warp}, {warp}, 0, 31, 0xffffffff;",
            )
        return self.known["warp"]

    @contextmanager
    def first_warp(self, active: Node | None = None) -> Iterator[str]:
        """What is printed within is for that warp alone, or the producer. Gives the label at its end."""
        warp, wanted, end = "0" if self.is_producing else self.warp_number(), self.new("pred"), self.label()
        test = f"and.u32 {wanted}, {warp}, 0, {self.of(active)}" if active else f"u32 {wanted}, {warp}, 0"
        self.lines += f"setp.eq.{test};", f"@!{wanted} bra.uni {end};"
        yield end
        self.lines.append(f"{end}:")

    @contextmanager
    def one_thread(self, active: Node | None = None) -> Iterator[None]:
        with self.first_warp(active) as end:
            self.lines.append(f"@!{self.elected()} bra {end};")
            yield

    def elected(self) -> str:
        """A predicate that holds in one lane, once all the warp's lanes have come here."""
        self.lines.append(f"elect.sync _|{(chosen := self.new('pred'))}, 0xffffffff;")
        return chosen

    def in_shared(self, offset: Node) -> str:
        address = self.new("b32")
        self.lines.append(f"add.u32 {address}, {self.shared}, {self.of(offset)};")
        return address

    # Copies

    def _signals(self, node: Node) -> None:
        is_opening = node.attrs["is_opening"]
        if self.is_paired and not is_opening:  # they must outlive the other workgroup's last release
            self.lines += "barrier.cluster.arrive.aligned;", "barrier.cluster.wait.aligned;"
        if not self.is_producing:
            form = "mbarrier.init.shared.b64 {}, {};" if is_opening else "mbarrier.inval.shared.b64 {};"
            signals = signal_counts(node, self.launch.workgroup // WAVE * (1 + self.is_paired)).items()
            with self.one_thread():
                self.lines += [form.format(f"[{self.shared}+{address}]", count) for address, count in signals]
                self.lines += ["fence.proxy.async;"] * is_opening
        if self.producers and node in self.last_openings:
            self.hand_over_signals()

    @cached_property
    def last_openings(self) -> set[Node]:
        """Of each loop's rings."""
        uses = [node for node in self.region.walk() if node.op in (ops.SIGNALS, ops.BULK_LOAD)]
        return {node for node, later in pairwise(uses) if node.op is ops.SIGNALS and later.op is ops.BULK_LOAD}

    def hand_over_signals(self) -> None:
        """To the producer, and in a pair to the other workgroup."""
        if self.is_paired:
            arrive = "fence.mbarrier_init.release.cluster;", "barrier.cluster.arrive.relaxed.aligned;"
            self.lines += *arrive, "barrier.cluster.wait.aligned;"
        else:
            with self.first_warp():
                self.lines.append(f"barrier.sync 1, {2 * WAVE};")

    def panels(self, node: Node, pointer: str, address: Node, index: Sequence[Node]) -> Iterator[tuple[str, str]]:
        """For each instruction of a copy: its place in shared memory, and its box."""
        array, arrangement = node.attrs["array"], node.attrs["arrangement"]
        place, (along, *others) = self.in_shared(address), map(self.of, index)
        for first in range(0, arrangement.shape[arrangement.order[0]], arrangement.span):
            self.lines.append(f"add.s32 {(start := self.new('b32'))}, {along}, {first};")
            offset = first * array.box[1] * array.buffer.dtype.itemsize
            yield f"[{place}+{offset}]", f"[{pointer}, {braced([start, *others])}]"

    def map_of(self, load: Node, rows: str) -> str:
        """The tensor map whose box has so many rows."""
        array = load.attrs["array"]
        if "edge" not in load.attrs:
            return self.pointers[array]
        pointer, is_whole = self.new("b64"), self.new("pred")
        self.lines += (
            f"setp.eq.u32 {is_whole}, {rows}, {array.box[1]};",
            f"selp.b64 {pointer}, {self.pointers[array]}, {self.pointers[load.attrs['edge']]}, {is_whole};",
        )
        return pointer

    def _bulk_load(self, node: Node) -> None:
        if self.producers and not self.is_producing:
            return
        array = node.attrs["array"]
        copy = f"cp.async.bulk.tensor.{len(array.box)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        is_common = self.is_paired and node.attrs["is_common"]
        with self.one_thread(node.args[0]):
            signal, (rows, count), size = self.in_shared(node.args[2]), map(self.of, node.args[3:5]), self.new("b32")
            self.lines += (
                f"mul.lo.u32 {size}, {rows}, {array.box[0] * array.buffer.dtype.itemsize};",
                f"mul.lo.u32 {size}, {size}, {count};",
                f"mbarrier.arrive.expect_tx.shared.b64 _, [{signal}], {size};",
            )
            panels = self.panels(node, self.map_of(node, rows), node.args[1], node.args[5:])
            for number, (panel, box) in enumerate(panels):
                wanted, operands = self.new("pred"), f"{panel}, {box}, [{signal}]"
                self.lines.append(f"setp.gt.u32 {wanted}, {count}, {number};")
                if is_common:
                    self.lines.append(f"and.pred {wanted}, {wanted}, {self.has_turn};")
                    self.lines.append(f"@{wanted} {copy}.multicast::cluster {operands}, 3;")
                else:
                    self.lines.append(f"@{wanted} {copy} {operands};")
        if is_common:
            self.lines.append(f"not.pred {self.has_turn}, {self.has_turn};")

    def _bulk_store(self, node: Node) -> None:
        copy = f"cp.async.bulk.tensor.{len(node.attrs['array'].box)}d.global.shared::cta.bulk_group"
        with self.one_thread():
            for panel, box in self.panels(node, self.pointers[node.attrs["array"]], node.args[0], node.args[1:]):
                self.lines.append(f"{copy} {box}, {panel};")
            self.lines.append("cp.async.bulk.commit_group;")

    def _await_puts(self, node: Node) -> None:
        with self.one_thread():  # the same thread is elected each time
            self.lines.append(f"cp.async.bulk.wait_group{'' if node.attrs.get('until_written') else '.read'} 0;")

    def _await_signal(self, node: Node) -> None:
        if self.producers and not self.is_producing and is_producers(node):
            return
        with self.first_warp(node.args[2]) if node.args[2:] else nullcontext():
            signal, again, is_done = self.in_shared(node.args[0]), self.label(), self.new("pred")
            wait = f"mbarrier.try_wait.parity.shared::cta.b64 {is_done}, [{signal}], {self.of(node.args[1])};"
            self.lines += f"{again}:", wait, f"@!{is_done} bra {again};"

    def _raise_signal(self, node: Node) -> None:
        self.lines += [_PROXY_FENCE] * self.has_read
        self.lines.append("bar.warp.sync 0xffffffff;")  # orders the other lanes' reads
        signal, active = self.in_shared(node.args[0]), self.of(node.args[1])
        if self.is_paired:  # a lane tells each of the two
            lane, chosen = self.new("b32"), self.new("pred")
            self.lines += f"mov.u32 {lane}, %laneid;", f"setp.lt.and.u32 {chosen}, {lane}, 2, {active};"
            self.lines.append(f"@{chosen} mapa.shared::cluster.u32 {signal}, {signal}, {lane};")
        else:
            chosen = self.elected()
            self.lines.append(f"and.pred {chosen}, {chosen}, {active};")
        space = "cluster" if self.is_paired else "cta"
        self.lines.append(f"@{chosen} mbarrier.arrive.shared::{space}.b64 _, [{signal}];")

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
            warps = instruction.threads // WAVE * (scheme.groups[0] if place else 1)
            self.divide(group, self.warp_number(), warps)
            if not place and scheme.groups[1] > 1:
                self.divide(above := self.new("b32"), group, scheme.groups[0])
                self.lines.append(f"mad.lo.s32 {group}, {above}, {-scheme.groups[0]}, {group};")
            self.lines.append(f"mad.lo.u32 {low}, {group}, {units(count * extent, 0)}, {low};")
        descriptors = [[self.new("b64") for _ in range(scheme.steps)] for _ in range(count)]
        for part, k in product(range(count), range(scheme.steps)):
            word, offset = self.new("b32"), units(part * extent, k * instruction.depth) + (panel // _UNIT << 16)
            self.lines += (
                f"add.u32 {word}, {low}, {offset};",
                f"mov.b64 {descriptors[part][k]}, {{{word}, {upper:#x}}};",
            )
        return descriptors

    def divide(self, result: str, small: str, divisor: int) -> None:
        """Exact for a warp's number. ptxas would make a long sequence of `div`."""
        self.lines += f"mul.lo.u32 {result}, {small}, {-(-(2**16) // divisor)};", f"shr.u32 {result}, {result}, 16;"

    def home(self, node: Node) -> list[str]:
        """Registers for a result: those that carry it around its loop, if they are free. ptxas would copy it there."""
        for region in (x.regions[0] for x in self.region.walk() if x.op is ops.WHILE and node in x.regions[0].yields):
            if node in region.body:
                carried = self.registers[region.params[region.yields.index(node) - 1]]
                later = Region(body=region.body[region.body.index(node) + 1 :], yields=region.yields)
                needed = (self.registers.get(value, ()) for value in (node.args[0], *later.outer_values()))
                if all(map(set(carried).isdisjoint, needed)):
                    return carried
        return self.like(node)

    def _group_mma(self, node: Node) -> None:
        scheme: GroupScheme = node.attrs["scheme"]
        instruction, (a, _, c), arrangements = scheme.instruction, node.args, node.attrs["arrangements"]
        repeats, columns, steps = node.attrs["piece"]
        right = self.descriptors(node, 1, scheme.columns // len(columns), len(columns))[columns[0] // len(columns)]
        if arrangements[0]:
            left = self.descriptors(node, 0, scheme.repeats, instruction.rows)
        else:
            words = iter(self.registers[a])
            left = [[braced([next(words) for _ in range(4)]) for _ in right] for _ in range(scheme.repeats)]
        is_zero = c.op is ops.VECTOR and all(x.op is ops.CONSTANT and x.attrs["value"] == 0 for x in c.args)
        sums = self.registers[node] = self.registers[c] if node.attrs["in_place"] else self.home(node)
        if not is_zero:
            self.assign([node], [c])
        items, each = ".".join(TYPE_NAMES[dtype] for dtype in instruction.operands), len(sums) // len(repeats)
        name = f"{instruction.name}.m{instruction.rows}n{len(columns)}k{instruction.depth}.f32.{items}"
        transposable = arrangements if instruction.operand.itemsize == 2 else ()
        transposes = "".join(f", {int(x.order[0] == place)}" for place, x in enumerate(transposable) if x)
        self.lines.append("wgmma.fence.sync.aligned;")
        for k, (place, m) in product(steps, enumerate(repeats)):
            operands = f"{braced(sums[place * each : (place + 1) * each])}, {left[m][k]}, {right[k]}"
            self.lines.append(f"{name} {operands}, {int(k > steps[0] or not is_zero)}, 1, 1{transposes};")
        self.lines.append("wgmma.commit_group.sync.aligned;")

    def _await_products(self, node: Node) -> None:
        self.lines.append(f"wgmma.wait_group.sync.aligned {node.attrs['pending']};")
