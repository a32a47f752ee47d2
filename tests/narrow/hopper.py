"""How sm_90's tensor cores sum. An H200's results equal this model's, bit for bit."""

import ml_dtypes
import numpy as np

PIECE = 128  # of k, after which fp8 sums move to float32


def _exponents(x, least=-126):
    return np.where(x == 0, -999, np.maximum(np.frexp(x)[1] - 1, least))


def _truncated(x, unit):
    return np.trunc(x / unit) * unit


def truncating_product(a, b):
    """`a @ b.T`. An instruction aligns its products and its sum so far to the largest, and cuts each off after 25 bits
    of fraction, or 13 for fp8. Its result is cut off too."""
    depth, bits = 32 // a.itemsize, {1: 13, 2: 25}[a.itemsize]
    of_a, of_b = (_exponents(np.float64(x), ml_dtypes.finfo(x.dtype).minexp) for x in (a, b))
    total = np.zeros((len(a), len(b)))
    for k in (slice(first, first + depth) for first in range(0, a.shape[1], depth)):
        unit = 2.0 ** (np.maximum((of_a[:, None, k] + of_b[:, k]).max(2), _exponents(total)) - bits)
        products = np.float64(a[:, None, k]) * np.float64(b[:, k])
        total = _truncated(products, unit[..., None]).sum(2) + _truncated(total, unit)
        total = _truncated(total, 2.0 ** (_exponents(total) - min(bits, 23)))
    return total


def float8_product(a, a_scales, b, b_scales):
    """Any scales are those of blocks of one piece."""
    total = 0
    for block, first in enumerate(range(0, a.shape[1], PIECE)):
        scales = 1 if a_scales is None else np.float64(a_scales[:, block, None]) * b_scales[:, block]
        total += truncating_product(a[:, first : first + PIECE], b[:, first : first + PIECE]) * scales
    return total
