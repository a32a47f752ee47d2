"""Chooses the kind of a program, and has it written."""

from tests.generator.product_loops import ProductWriter
from tests.generator.programs import REFUSALS

KINDS = ["arrays"] * 4 + ["tiles"] * 4 + ["launch", "product", "product loop", "attention"]


def generate(random, kind=None):
    """A program and NumPy's outcome of it."""
    kind = kind or random.choice(KINDS)
    while True:
        writer = ProductWriter(random)
        try:
            if kind == "launch":
                writer.explicit_launch()
            elif kind == "attention":
                writer.attention()
            elif kind == "product loop":
                writer.product_loop()
            else:
                writer.attempt({"tiles": writer.grid, "product": writer.deep_product}.get(kind, writer.define))
                for _ in range(random.choice([0, 0, 0, 0, 1] if kind != "arrays" else [0, 1, 1, 2, 3])):
                    writer.attempt(writer.statement)
                writer.attempt(writer.results)
            return writer.program, writer.program.expected()
        except REFUSALS:
            continue
