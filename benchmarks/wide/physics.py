"""Work on all pairs, stencils, and small batched products."""

import torch

import rocroller as rr
from benchmarks.wide.case import Case, half, integers, normal, uniform

SOFTENING = 0.01


def n_body(positions, masses):
    apart = positions - positions[:, None]
    nearness = rr.rsqrt((apart * apart).sum(2, keepdims=True) + SOFTENING)
    return (apart * (masses[:, None] * nearness * nearness * nearness)).sum(1)


def torch_n_body(positions, masses):
    apart = positions - positions[:, None]
    nearness = torch.rsqrt((apart * apart).sum(2, keepdim=True) + SOFTENING)
    return (apart * (masses[:, None] * nearness * nearness * nearness)).sum(1)


def nearest_centres(points, centres):
    return ((points[:, None] - centres) ** 2).sum(2).argmin(1)


def heat_step(u):
    inner = u[1:-1, 1:-1, 1:-1]
    faces = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    return inner + 0.1 * (faces + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * inner)


def small_products(a, b):
    return a @ b


CASES = [
    Case(n_body, torch_n_body, lambda n: (normal(n, 3), uniform(n)), (37,), (512,), (8192,)),
    Case(
        nearest_centres,
        nearest_centres,
        lambda n, k, depth: (integers(99, n, depth).float(), integers(99, k, depth).float()),  # whose sums are exact
        *((37, 5, 3), (4096, 16, 3), (262144, 128, 8)),
    ),
    Case(heat_step, heat_step, lambda n: (normal(n, n, n),), (9,), (48,), (384,)),
    Case(
        small_products,
        small_products,
        lambda batch, n: (half(batch, n, n), half(batch, n, n)),
        *((5, 12), (512, 16), (32768, 32)),
    ),
]
