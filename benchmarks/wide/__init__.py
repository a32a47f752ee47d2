"""Thirty kernels of the kinds that people publish, written plainly, each beside the same function in torch."""

import os

from benchmarks.wide import images, learning, ordering, physics

CASES = {case.name: case for module in (images, ordering, learning, physics) for case in module.CASES}


def chosen_cases():
    """All, or with `WIDE=pool,sort` those that have such names."""
    words = os.environ.get("WIDE", "").split(",")
    return [case for name, case in CASES.items() if any(word in name for word in words)]
