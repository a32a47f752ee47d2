"""The order in which to select a loop whose products are scaled before they join its sums.

A lane program leaves that arithmetic to the end of the trip, which keeps all of the trip's results in registers beside
the sums. If each matrix instruction takes its turn with the reads before it and the arithmetic after it, a few are."""

from __future__ import annotations

from collections import defaultdict

from rocroller.ir import ops
from rocroller.ir.nodes import Node

_ON_DEMAND = (ops.MMA, ops.SHARED_LOAD)


def _stretches(body: list[Node]) -> list[list[Node]]:
    """Each after the first starts with a write or a nested region, which only arithmetic may pass."""
    stretches: list[list[Node]] = [[]]
    for node in body:
        if node.op.effect in (ops.Effect.WRITES, ops.Effect.NESTED):
            stretches.append([])
        stretches[-1].append(node)
    return stretches


def _followers(stretches: list[list[Node]]) -> dict[Node, list[Node]]:
    """For each matrix instruction, the arithmetic on its result that could be done in its stretch. A stretch has none
    if it combines two results or multiplies one again, as attention does."""
    earliest: dict[Node, int] = {}  # the stretch in which a value can be had
    origins: dict[Node, Node] = {}
    followers: dict[Node, list[Node]] = defaultdict(list)
    mixed: set[int] = set()
    for number, nodes in enumerate(stretches):
        for node in nodes:
            moves = node.op.effect is ops.Effect.PURE and node.op is not ops.MMA
            at = max([earliest.get(arg, 0) for arg in node.args], default=0) if moves else number
            earliest.update(dict.fromkeys((node, *node.results), at))
            results = [arg for arg in node.args if arg in origins and earliest[arg] == at]
            if node.op is ops.MMA:
                origins[node] = node
                if any(arg.op is not ops.MMA for arg in results):
                    mixed.add(at)
            elif moves and results:
                origins[node] = origin = origins[results[0]]
                followers[origin].append(node)
                if any(origins[arg] is not origin for arg in results):
                    mixed.add(at)
    return {product: nodes for product, nodes in followers.items() if earliest[product] not in mixed}


def in_turns(body: list[Node]) -> list[Node]:
    if not any(node.op is ops.EXTRACT and node.args[0].op is ops.MMA for node in body):
        return body
    followers = _followers(stretches := _stretches(body))
    places, order = {node: place for place, node in enumerate(body)}, list[Node]()

    def take(wanted: list[Node]) -> None:
        """These nodes, and what they need."""
        found: dict[Node, int] = {}
        while wanted:
            if (node := wanted.pop()) in places:
                found[node] = places.pop(node)
                wanted += node.args
        order.extend(sorted(found, key=found.__getitem__))

    for nodes in stretches:
        if products := [node for node in nodes if node in followers]:
            take([node for node in nodes if node.op.effect is not ops.Effect.PURE and node.op not in _ON_DEMAND])
        for product in products:
            take(followers[product])
        take(nodes)
    return order
