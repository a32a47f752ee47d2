"""The cycles that each kernel would take if only memory, or only its arithmetic, held it back."""

import math

import torch

from rocroller.amdgpu.targets import TARGETS
from rocroller.amdgpu.timing.chips import CHIPS

_VECTOR_OPERATIONS = 128  # packed float32 operations in each cycle of a compute unit


def _bytes(*arrays):
    return sum(x.numel() * x.itemsize for x in arrays)


def _rows(table, index):
    return index.numel() * _bytes(table[0])


# The bytes moved besides the results', where that is not each argument once.
_MOVED = {
    "embedding": lambda table, tokens: _bytes(tokens) + _rows(table, tokens),
    "embedding_bag": lambda table, bags: _bytes(bags) + _rows(table, bags),
    "embedding_gradient": lambda table, tokens, gradient: _bytes(tokens) + 3 * _bytes(gradient),
    **dict.fromkeys(("adamw", "lamb"), lambda weights, *state: 7 * _bytes(weights)),
}
_MULTIPLY_ADDS = {
    "convolution": lambda x, w: math.prod(x.shape[:3]) * w.numel(),
    "small_products": lambda a, b: a.numel() * b.shape[2],
}
_OPERATIONS = {  # where a multiply and an add are one
    "n_body": lambda positions, masses: 13 * len(masses) ** 2,
    "nearest_centres": lambda points, centres: 2 * len(points) * centres.numel(),
}


def least_cycles(case, size, target):
    args = case.arguments(size, "meta")
    results = case.theirs(*args)
    results = [x for x in (results if isinstance(results, tuple) else (results,)) if isinstance(x, torch.Tensor)]
    moved = _MOVED.get(case.name, _bytes)(*args) + _bytes(*results)
    units, rates = TARGETS[target].compute_units, TARGETS[target].rates
    arithmetic = [
        counts[case.name](*args) / rate / units
        for counts, rate in ((_MULTIPLY_ADDS, rates.multiply_adds), (_OPERATIONS, _VECTOR_OPERATIONS))
        if case.name in counts
    ]
    return max([moved / CHIPS[target].memory_bandwidth, *arithmetic])
