"""The state that selection rules share, and the table in which they are entered."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocroller.amdgpu import costs
from rocroller.amdgpu.machine import MOST_PRELOADED, Argument, Instruction
from rocroller.amdgpu.selection.emitter import Emitter
from rocroller.amdgpu.selection.facts import Facts
from rocroller.amdgpu.selection.pairs import find_pairs, select_pair
from rocroller.amdgpu.selection.turns import in_turns
from rocroller.amdgpu.virtual import Value, Word, bind
from rocroller.ir import ops
from rocroller.ir.dtypes import float32
from rocroller.ir.errors import CompilerBug
from rocroller.ir.nodes import Buffer, Node, Region
from rocroller.ir.ops import Op
from rocroller.ir.plan import Launch, Scalar

type Rule = Callable[[Selector, Node], Value]
RULES: dict[Op, Rule] = {}
ARGUMENT_RUN = 4  # dwords that one scalar load fetches


def rule(*operations: Op) -> Callable[[Rule], Rule]:
    """Enter a function that emits these operations and gives their value.

    A rule may look through its operands and take theirs instead. What it thereby leaves unused is removed later."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return enter


def lay_out(launch: Launch) -> list[Argument]:
    """The kernarg segment."""
    arguments, end = [], 0
    for argument in launch.arguments:
        if isinstance(argument, Buffer):
            size, kind, name = 8, "global_buffer", argument.name
        else:
            assert isinstance(argument, Scalar)  # no AMD target has a copy engine
            size, kind, name = argument.dtype.itemsize, "by_value", ""
        arguments.append(Argument(end + -end % size, size, kind, name))
        end = arguments[-1].offset + size
    return arguments


class Selector(Emitter):
    """At entry, a kernel's SGPRs hold the kernarg pointer, the preloaded arguments and the workgroup's id."""

    def __init__(self, kernel: Node, processor: str) -> None:
        self.launch: Launch = kernel.attrs["launch"]
        self.arguments = lay_out(self.launch)
        dwords = sum(self.arguments[-1][:2]) // 4 if self.arguments else 0
        self.preloaded = min(dwords, MOST_PRELOADED)
        self.kernarg_bytes = 4 * (dwords + (self.preloaded - dwords) % ARGUMENT_RUN)
        self.first_sgprs = bind(tuple([Word("s") for _ in range(2 + self.preloaded + 1)]))
        self.workitem = Word("v")
        super().__init__(processor, (self.first_sgprs, bind((self.workitem,))))
        self.facts = Facts(kernel.regions[0], self.launch.workgroup)
        self.uses = self.facts.uses
        self.values: dict[Node, Value] = {}
        self.uniform_conditions: set[Node] = set()  # whose masks are all ones or all zeros
        self.partly_uniform: set[Node] = set()  # conjunctions of those with others
        self.packs = True  # whether packed float32 instructions pay in the current region
        self.subtrees: dict[Node, list[Node]] = {}  # the operands of nodes that their only user will compute
        self.addresses: dict[Buffer, Value] = {}

    def select(self, region: Region) -> None:
        values, outer = self.values, self.packs
        self.packs = not (costs.excludes_mfma(self.isa["v_pk_add_f32"]) and self._products_hide_arithmetic(region))
        pairs = find_pairs(region) if self.packs else {}
        is_repeated = self.scopes[self.depth].block.loops > 0
        for node in in_turns(region.body) if is_repeated else region.body:
            self.line = node.line
            if node in pairs:
                select_pair(self, node, pairs[node])
            elif node not in values:
                values[node] = RULES.get(node.op, _refuse)(self, node)
        self.packs = outer

    def value(self, node: Node) -> Value:
        """That of a pure node, selected ahead of its turn if need be."""
        if node not in self.values:
            for arg in node.args:
                self.value(arg)
            self.values[node] = RULES[node.op](self, node)
        return self.values[node]

    def _products_hide_arithmetic(self, region: Region) -> bool:
        """Whether a region's float arithmetic fits into the time of its matrix instructions. Packing would only halve
        it, so half is enough, unless functions or casts want that time too."""
        products = [Instruction(self.isa[node.attrs["instruction"].name]) for node in region.body if node.op is ops.MMA]
        hidden = sum(costs.pipe_cycles(product) - costs.vector_cycles(product) for product in products)
        if not hidden:
            return False
        arities = [node.op.arity for node in region.body if node.op.arity and node.dtype == float32]
        cycles = costs.ISSUE * sum(arity > 1 for arity in arities)
        return hidden >= (cycles if 1 in arities else cycles // 2)

    def operands(self, node: Node) -> list[Value]:
        values = self.values
        return [values[arg] for arg in node.args]

    def with_signs(self, name: str, args: Sequence[Node], negated: int = 0, last: Word | None = None) -> Value:
        """A vector instruction that takes in its sources' negations and absolute values. `last` is one more source."""
        sources, absolute = [], 0
        for n, arg in enumerate(args):
            if arg.op is ops.NEGATIVE:
                arg, negated = arg.args[0], negated ^ 1 << n
            if arg.op is ops.ABSOLUTE:
                arg, absolute = arg.args[0], absolute | 1 << n
            sources.append(self.values[arg])
        if last:
            sources.append(last)
        return self.valu(name, *sources, neg=negated, abs=absolute) if negated | absolute else self.valu(name, *sources)

    def is_private(self, node: Node) -> bool:
        """Whether a vector result was computed in this region for one use, which may then absorb it."""
        value = self.values[node]
        return self.uses[node] == 1 and type(value) is Word and value.file == "v" and value.depth == self.depth

    def argument(self, index: int) -> Value:
        offset, size = self.arguments[index][:2]
        first = offset // 4
        if first < self.preloaded:
            words = self.first_sgprs[2 + first :]
        else:
            within = (first - self.preloaded) % ARGUMENT_RUN
            words = self.once(Selector._load_arguments, first - within)[within:]
        return words[0] if size == 4 else words[:2]

    def _load_arguments(self, first: int) -> Value:
        words = self.new("s", ARGUMENT_RUN)
        self.emit(f"s_load_dwordx{ARGUMENT_RUN}", (words, self.first_sgprs[:2], None), {"offset": 4 * first})
        return words

    def address(self, buffer: Buffer) -> Value:
        if buffer not in self.addresses:
            self.addresses[buffer] = self.argument(self.launch.arguments.index(buffer))
        return self.addresses[buffer]


def unselectable(node: Node) -> Exception:
    types = ", ".join(str(arg.dtype) for arg in node.args)
    return CompilerBug.at(f"No instruction computes {node.dtype} by {node.op}({types}).", node.line)


def _refuse(_: Selector, node: Node) -> Value:
    raise unselectable(node)
