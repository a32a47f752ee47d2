"""Loops and branches. Their conditions are the same in all lanes, so they never change EXEC."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.amdgpu.selection.conditions import set_scc
from rocroller.amdgpu.selection.emitter import Scope
from rocroller.amdgpu.selection.facts import constant_of, word_count
from rocroller.amdgpu.selection.selector import Selector, rule
from rocroller.amdgpu.virtual import ESSENTIAL, Block, Value, Word, bind, make_op, words_in
from rocroller.ir import ops
from rocroller.ir.nodes import Node, Region


def _variables(s: Selector, nodes: Sequence[Node], depth: int) -> list[Word]:
    """Registers for values that come from several places, as the values of these nodes."""
    variables: list[Word] = []
    for node in nodes:
        file = "s" if s.facts.is_uniform(node) else "v"
        words = tuple([Word(file, depth) for _ in range(word_count(node))])
        if node.shape:
            bind(words)
        s.values[node] = words if len(words) > 1 else words[0]
        variables += words
    return variables


def _words_of(s: Selector, nodes: Sequence[Node]) -> list[Value]:
    return [word for node in nodes for word in words_in(s.values[node])]


def _assign(s: Selector, variables: Sequence[Word], sources: Sequence[Value], urgency: int) -> None:
    """Set all the variables at once, although some may be the sources of others."""
    pairs = [(variable, source) for variable, source in zip(variables, sources, strict=True) if variable is not source]
    changed = {variable for variable, _ in pairs}
    pairs = [(variable, s.copy(source.file, source) if source in changed else source) for variable, source in pairs]
    for variable, source in pairs:
        s.assign(variable, source, urgency)


def _branch(s: Selector, name: str, target: Block) -> None:
    s.emit(name, (target.label,), accesses=ESSENTIAL)
    block = s.scopes[s.depth].block
    block.target, block.falls_through = target, name != "s_branch"


def _branch_if(s: Selector, condition: Node, wanted: bool, target: Block) -> None:
    if (known := constant_of(condition)) is None:
        first, when_true = set_scc(s, condition)
        _branch(s, "s_cbranch_scc1" if when_true == wanted else "s_cbranch_scc0", target)
        s.glue(first)
    elif bool(known) == wanted:
        _branch(s, "s_branch", target)


def _enter(s: Selector, region: Region, loops: int) -> Block:
    """Select a region in a new scope, which stays the current one. Gives its first block."""
    line, first = s.line, Block(loops)
    s.blocks.append(first)
    s.scopes.append(Scope(first))
    s.switch(len(s.scopes) - 1)
    s.select(region)
    s.line = line
    return first


def _leave(s: Selector) -> None:
    s.scopes.pop()
    s.switch(len(s.scopes) - 1)


def _continue_in(s: Selector, block: Block) -> None:
    s.blocks.append(block)
    s.scopes[s.depth].block = block
    s.switch(s.depth)


@rule(ops.WHILE)
def _loop(s: Selector, node: Node) -> None:
    (body,), loops = node.regions, s.scopes[s.depth].block.loops
    variables = _variables(s, body.params, s.depth + 1)
    head = _enter(s, body, loops + 1)
    _repeat(s, variables, body, head)
    _leave(s)

    after = Block(loops)
    _assign(s, variables, _words_of(s, node.args[1:]), 2 * loops)
    _branch_if(s, node.args[0], False, after)
    _continue_in(s, after)
    for variable in variables:
        variable.depth = s.depth
    s.values.update(zip(node.results, [s.values[param] for param in body.params], strict=True))


def _repeat(s: Selector, variables: list[Word], body: Region, head: Block) -> None:
    """End a trip. The test comes last, unless it reads the old values: moves leave SCC as it is."""
    sources, last = _words_of(s, body.yields[1:]), s.scopes[s.depth].block
    last.passes_on = variables
    _branch_if(s, body.yields[0], True, head)
    start = len(s.code) - (last.target is head)
    while start < len(s.code) and s.code[start].glued:
        start -= 1
    test = s.code[start:]
    if any(word in op.reads for op in test for word in variables):
        branch = s.code.pop()
        _assign(s, variables, sources, 2 * head.loops + 1)
        s.code.append(branch)
        s.glue(start)
    else:
        del s.code[start:]
        _assign(s, variables, sources, 2 * head.loops + 1)
        # Reading the variables ends their sources' lives at the moves, which can then vanish.
        names = {
            old: new for new, old in zip(variables, sources, strict=True) if type(old) is Word and old.file == new.file
        }
        for op in test:
            s.code.append(make_op(op.row, [names.get(x, x) for x in op.operands], op.modifiers, op.line, op.accesses))
            s.code[-1].glued = op.glued


@rule(ops.BRANCH)
def _choice(s: Selector, node: Node) -> None:
    """An arm whose moves all vanish is left with nothing to jump over: `allocation.physical` drops that jump."""
    loops = s.scopes[s.depth].block.loops
    variables, after = _variables(s, node.results, s.depth), Block(loops)
    swapped = not node.regions[0].body
    for arm in node.regions[::-1] if swapped else node.regions:
        start = _enter(s, arm, loops)
        _assign(s, variables, _words_of(s, arm.yields), 2 * loops + 1)
        if arm is node.regions[swapped]:
            _branch(s, "s_branch", after)
        _leave(s)
    _branch_if(s, node.args[0], swapped, start)
    _continue_in(s, after)
