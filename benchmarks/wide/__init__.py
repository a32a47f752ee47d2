"""Thirty kernels of the kinds that people publish, written plainly, each beside the same function in torch."""

from benchmarks.wide import images, learning, ordering, physics

CASES = {case.name: case for module in (images, ordering, learning, physics) for case in module.CASES}
