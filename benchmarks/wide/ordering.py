"""Scans, sorts, searches and the routing of a mixture of experts."""

import numpy as np
import torch

import rocroller as rr
from benchmarks.wide.case import Case, distinct, half, integers, normal

EXPERTS_PER_TOKEN, CANDIDATES, BINS = 8, 50, 256


def long_cumsum(x):
    return x.cumsum()


def log_cumsum_exp(x):
    return np.logaddexp.accumulate(x, axis=1)


def top_candidates(logits):
    return rr.topk(logits, CANDIDATES)


def sort_rows(x):
    return np.sort(x, axis=1)


def sample(logits, noise):  # by the Gumbel trick
    return (logits / 0.7 + noise).argmax(1)


def route(logits):
    best, experts = rr.topk(logits, EXPERTS_PER_TOKEN)
    weights = np.exp(best - best[:, :1])
    return weights / weights.sum(1, keepdims=True), experts


def torch_route(logits):
    best, experts = logits.topk(EXPERTS_PER_TOKEN)
    return best.softmax(1), experts


def combine_experts(outputs, places, weights):
    return (outputs[places] * weights[..., None]).sum(1)


def histogram(values):
    return np.bincount(values, minlength=BINS)


def torch_histogram(values):  # torch.bincount waits for the GPU, so no graph can hold it
    return values.new_zeros(BINS).index_add_(0, values, torch.ones_like(values))


def bucketize(edges, x):
    return np.searchsorted(edges, x)


CASES = [
    Case(long_cumsum, lambda x: x.cumsum(0), lambda n: (normal(n),), (3001,), (100_000,), (1 << 26,)),
    Case(log_cumsum_exp, lambda x: x.logcumsumexp(1), lambda *s: (normal(s),), (3, 70), (64, 1000), (16384, 2048)),
    Case(top_candidates, lambda x: x.topk(CANDIDATES), lambda *s: (distinct(*s),), (2, 300), (4, 50257), (512, 50257)),
    Case(sort_rows, lambda x: x.sort(1).values, lambda *s: (normal(s),), (3, 70), (128, 200), (32768, 1024)),
    Case(
        sample,
        lambda logits, noise: (logits / 0.7 + noise).argmax(1),
        lambda *shape: (normal(shape), normal(shape)),
        *((3, 700), (4, 50257), (512, 128256)),
    ),
    Case(route, torch_route, lambda *shape: (distinct(*shape),), (9, 24), (256, 64), (131072, 256)),
    Case(
        combine_experts,
        lambda outputs, places, weights: (outputs[places] * weights[..., None]).sum(1),
        lambda n, k, width: (half(n * k, width), torch.randperm(n * k).reshape(n, k), half(n, k)),
        *((5, 3, 40), (64, 8, 2048), (8192, 8, 2048)),
    ),
    Case(histogram, torch_histogram, lambda n: (integers(BINS, n),), (3001,), (65536,), (1 << 24,)),
    Case(
        bucketize,
        torch.searchsorted,
        lambda edges, n: (normal(edges).sort().values, normal(n)),
        *((37, 500), (255, 65536), (1000, 1 << 24)),
        searches=True,
    ),
]
