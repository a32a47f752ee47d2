"""Loading a trip ahead the operands that go straight to the registers that multiply them."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.nodes import Node, parameters_like
from rocroller.passes.pipelining.base import Pipeline


def with_fragments_ahead(job: Pipeline) -> Node:
    """The loop, carrying each such load from the trip before. Its first results are the old loop's."""
    operands = [arg for node in job.body.body if node.op is ops.DOT for arg in node.args[:2]]
    cones = [job.predictable[x] for x in operands if x in job.predictable and x not in job.cones]
    loads = list(dict.fromkeys(node for cone in cones for node in cone if node.op is ops.LOAD))
    loads = [node for node in loads if not any(node in cone for cone in job.cones.values())]
    if not loads:
        return job.loop
    b, count = job.b, len(job.loop.args)

    def trip(*values: Node) -> Sequence[Node]:
        copier = Rewriter()
        copier.region = b.region
        copier.new.update(zip(loads, values[count:], strict=True))
        later = [b.add(job.of_trip(node, job.variable + job.step)) for node in loads]
        for node in job.body.body:
            if node not in loads:
                copier.visit(node)
        return [*(copier.new.get(value, value) for value in job.body.yields), *later]

    first = [b.add(job.of_trip(node, 0)) for node in loads]
    body = b.record(job.body.params + parameters_like(loads), trip)
    job.note("loads operands that stay in registers a trip ahead.")
    return job.loop.copy(
        args=(*job.loop.args, *first), regions=(body,), results=job.loop.results + parameters_like(first)
    )
