"""Random programs that run both as kernels and as plain NumPy. Values stay small integers, so both are exact."""

import random
import textwrap
import types

import numpy as np

SIZES = (1, 2, 3, 4, 5, 8, 17, 33, 70, 130)
DTYPES = ("int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float32", "float64")
MOST_ELEMENTS = 20_000

# In each, A and B are values, X and Y axes, K a small integer, S a slice and T a dtype.
EXPRESSIONS = """
A + B; A - B; A * B; np.maximum(A, B); np.where(A > B, A, K); abs(A); (A > K) & (B < 2); A // K; A.astype("T"); A * s
A.T; np.swapaxes(A, X, Y); A[S]; A[..., S]; A[S, S]; A[X]; A[:, None]; A[..., X]; np.flip(A, X); np.roll(A, K, X)
A.reshape(-1); A.reshape(-1, 2); A.reshape(A.shape[0], -1); np.broadcast_to(A, B.shape); np.repeat(A, 2, X)
np.tril(A, K); A.any(X); A.argmax(X)
np.concatenate([A, B], X); np.stack([A, B], X); np.pad(A, (1, 2)); np.pad(A, 1, "edge"); np.split(A, 2, X)[1]
wide(A).sum(X); wide(A).sum(); wide(A).sum((X, Y), keepdims=True); A.max(X, keepdims=True); A.min(X)
A - A.max(X, keepdims=True); wide(A).cumsum(X); np.sort(A, X); np.argsort(A, X, stable=True)
wide(A) @ wide(B); wide(A) @ wide(B).T; wide(A).T @ wide(B); wide(A) @ wide(B).T + C
np.take(A, B.astype("int32") % A.shape[X], X); np.take_along_axis(A, A.astype("int32") % A.shape[X], X)
"""
STATEMENTS = "A[S] = B[S]; A[...] = B; A[..., X] = K; A += B; A[S] -= 1; A[A > K] = 1; A[1:] = A[:-1]"


def _templates(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def wide(x):
    """In a type that holds sums exactly."""
    return x.astype("float32" if x.dtype.kind == "f" else "int32")


def small(x):
    return (wide(x) % 7).astype(x.dtype)


def _each_tile(size, tile):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _while(condition):
    while condition():
        yield


PLAIN_PYTHON = types.SimpleNamespace(
    grid=_each_tile,
    range=range,
    while_=_while,
    zeros=np.zeros,
    when=lambda condition: lambda function: condition and function(),
    cond=lambda condition, then, otherwise: then() if condition else otherwise(),
)


class Program:
    """`body` is built a line at a time. Each candidate is run in NumPy, and dropped if NumPy refuses it."""

    def __init__(self, seed):
        self.random, self.seed, self.body = random.Random(seed), seed, []
        sizes = self.random.sample(SIZES, 2) + self.random.sample(SIZES[:6], 1)
        self.layouts = [
            (
                self.random.choices(sizes, k=self.random.choice([1, 2, 2, 2, 3])) if place else sizes[:2],
                self.random.choice(DTYPES),
                self.random.choice(["C", "C", "F", "gaps", "reversed"]),
            )
            for place in range(3)
        ]
        self.layouts = [
            (shape[-2:] if np.prod(shape) > MOST_ELEMENTS else shape, *rest) for shape, *rest in self.layouts
        ]

    def arguments(self):
        generator, arrays = np.random.default_rng(self.seed), []
        for shape, dtype, order in self.layouts:
            x = generator.integers(0, 7, [*shape[:-1], 2 * shape[-1]]).astype(dtype)[..., ::2]
            arrays.append(x if order == "gaps" else x.copy()[::-1] if order == "reversed" else x.copy(order))
        return [*arrays, 2]

    def fill(self, template, names):
        choice = self.random.choice
        fillers = dict.fromkeys("ABC", lambda: choice(names + names[-2:] * 2))
        fillers |= dict.fromkeys("XY", lambda: str(choice([0, 1, -1, -2])))
        fillers |= {"K": lambda: choice("123"), "S": lambda: choice(["1:", ":-1", "::2", "::-1", ":3", "s:"])}
        fillers["T"] = lambda: choice(DTYPES)
        chosen = {letter: filler() for letter, filler in fillers.items()}
        for letter, text in chosen.items():
            template = template.replace(letter, text) if letter != "T" else template.replace('"T"', f'"{text}"')
        return template

    @property
    def source(self):
        return "def program(a, b, c, s):\n" + textwrap.indent("\n".join(self.body), "    ")

    def function(self, language):
        namespace = {"np": np, "rr": language, "wide": wide, "small": small}
        exec(self.source, namespace)
        return namespace["program"]


def _attempt(line, namespace):
    """The namespace after a line, or None if the line is wrong or its result is too large."""
    after = {name: np.array(x) if isinstance(x, np.ndarray) else x for name, x in namespace.items()}
    try:
        exec(line, {"np": np, "wide": wide, "small": small}, after)
    except (ValueError, TypeError, IndexError, OverflowError, MemoryError):
        return None
    is_fine = all(np.size(x) <= MOST_ELEMENTS and np.size(x) and np.ndim(x) <= 4 for x in after.values())
    scalars = [name for name, x in namespace.items() if name[0] == "v" and not np.ndim(x)]
    is_fine &= not any(name in line for name in scalars) or "(" not in line.replace(
        "small(", ""
    )  # NumPy lets a scalar have an axis 0
    return after if is_fine else None


def on_arrays(seed):
    """Expressions and statements on whole arrays, with views and overlaps."""
    program = Program(seed)
    namespace, names, assignable = dict(zip("abcs", program.arguments(), strict=True)), list("abc"), list("abc")
    while len(program.body) < 3 + seed % 6:
        name = f"v{len(names)}"
        if program.random.random() < 0.2:
            line = program.fill(program.random.choice(_templates(STATEMENTS)), assignable)
            if np.ndim(namespace[line.partition("[")[0].split()[0]]) == 0:
                continue
        else:
            expression = program.fill(program.random.choice(_templates(EXPRESSIONS)), names)
            stays_small = not any(word in expression for word in ("*", "wide", "arg", "+", "-"))
            line = f"{name} = {expression}" if stays_small else f"{name} = small({expression})"
        if after := _attempt(line, namespace):
            namespace = after
            program.body.append(line)
            if name in namespace:
                names.append(name)
                assignable += [name] * (
                    np.ndim(namespace[name]) > 0
                    and "broadcast" not in line
                    and "reshape" not in line
                    and all(n in assignable for n in names[:-1] if n in line)
                )
    program.body.append(f"return {', '.join(names[-2:])}")
    return program


ON_TILES = """
A + B; A * B - C; np.where(A > B, A, K); A[:, ::-1]; np.roll(A, K, 1); A.cumsum(1); A - A.max(1, keepdims=True)
A + B.sum(0); A + B.sum(); A + B.argmax(1)[:, None]; A.cumsum(0); np.sort(A); A @ w; A @ (B.T @ C); A @ B.T @ C
A + B[:, :1]; A + B[0]; A + B[-1]; A[::-1]; A + i; A + w[i % w.shape[0]]; A + w[0, B.astype("int32") % w.shape[1]]
np.take_along_axis(A, B.astype("int32") % w.shape[1], 1)
np.concatenate([A[:, 1:], B[:, :1]], 1); np.tril(A, K); A + B[:, i % w.shape[0], None]
"""
CONDITIONS = "A.sum() % 2 == 0; A[0, 0] > K; i % 2 == 0; s > K; (A > B).all()"


def on_tiles(seed):
    """Nested loops and branches in a grid of ragged tiles, which they assign in place."""
    program = Program(seed)
    rng, (rows, columns) = program.random, program.layouts[0][0]
    dtype, columns = rng.choice(["int32", "float32", "float64"]), min(columns, 33)
    shapes = [rows, columns], [rows, columns], [columns, columns]
    program.layouts = [(shape, dtype, order) for shape, (_, _, order) in zip(shapes, program.layouts, strict=True)]

    def filled(templates):
        return program.fill(rng.choice(_templates(templates)), ["x", "y", "z"])

    def block(depth):
        for _ in range(rng.randint(1, 3)):
            target, kind = rng.choice("xyz"), rng.randrange(9 if depth < 2 else 5)
            if kind < 3:
                yield f"{target}[...] = small({filled(ON_TILES)})"
            elif kind == 3:
                yield f"{target}[:, {rng.choice(['0', '::2', 'i % w.shape[0]'])}] += 1"
            elif kind == 4:
                arms = filled("lambda: A, lambda: B; lambda: small(A + B), lambda: C")
                yield f"{target}[...] = rr.cond({filled(CONDITIONS)}, {arms})"
            else:
                counter = f"n{depth}"
                yield from {
                    5: [f"for i{depth} in rr.range({filled('s; K; 0')}):"],
                    6: [f"for i{depth} in rr.range({filled('A')}.max().astype('int32') % 3):"],
                    7: [
                        f"{counter} = rr.zeros((), 'int32')",
                        f"for _ in rr.while_(lambda: {counter} < s):",
                        f"    {counter} += 1",
                    ],
                    8: [f"@rr.when({filled(CONDITIONS)})", "def _():"],
                }[kind]
                for line in block(depth + 1):
                    yield "    " + (line.replace("i %", f"i{depth} %") if kind in (5, 6) else line)

    tile = rng.choice([1, 4, 7, 16, 32])
    opening = ["x, y, w, i = a[m].copy(), b[m].copy(), c[...], s", "z = x * 0"]
    lines = [*opening, *block(0), *block(0), "a[m], b[m] = x + z, y"]
    program.body = [f"for m in rr.grid(a.shape[0], {tile}):", *("    " + line for line in lines)]
    return program
