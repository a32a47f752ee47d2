"""Convolutions, pooling and the norms of image models."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

import rocroller as rr
from benchmarks.wide.case import Case, half, normal, uniform

AROUND = (1, 1)
GROUPS = 32


def convolution(x, w):  # channels last: (batch, height, width, in) and (out, 3, 3, in)
    windows = sliding_window_view(np.pad(x, ((0, 0), AROUND, AROUND, (0, 0))), (3, 3), axis=(1, 2))
    patches = np.moveaxis(windows, 3, 5).reshape(-1, 9 * x.shape[3])
    return np.maximum(patches @ w.reshape(w.shape[0], -1).T, 0).reshape(*x.shape[:3], w.shape[0])


def torch_convolution(x, w):
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).relu().permute(0, 2, 3, 1)


def depthwise_convolution(x, w):  # (batch, height, width, channels) and (3, 3, channels)
    padded, (_, height, width, _) = np.pad(x, ((0, 0), AROUND, AROUND, (0, 0))), x.shape
    return sum(padded[:, i : i + height, j : j + width] * w[i, j] for i in range(3) for j in range(3))


def torch_depthwise_convolution(x, w):
    filters = w.permute(2, 0, 1)[:, None]
    return functional.conv2d(x.permute(0, 3, 1, 2), filters, padding=1, groups=x.shape[3]).permute(0, 2, 3, 1)


def causal_convolution(x, w):  # Mamba's: (batch, channels, length) and (channels, 4)
    padded = np.pad(x, ((0, 0), (0, 0), (3, 0)))
    y = sum(padded[..., i : i + x.shape[2]] * w[:, i, None] for i in range(4))
    return y * rr.sigmoid(y)


def torch_causal_convolution(x, w):
    return functional.silu(functional.conv1d(x, w[:, None], padding=3, groups=x.shape[1])[..., :-3])


def max_pool(x):  # (batch, channels, height, width)
    padded = np.pad(x, ((0, 0), (0, 0), AROUND, AROUND), constant_values=-np.inf)
    return sliding_window_view(padded, (3, 3), axis=(2, 3))[:, :, ::2, ::2].max((4, 5))


def average_pool(x):
    batch, channels, height, width = x.shape
    return x.reshape(batch, channels, height // 2, 2, width // 2, 2).mean((3, 5))


def batch_norm(x, weight, bias):
    mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    return np.maximum((x - mean) * rr.rsqrt(variance + 1e-5) * weight[:, None, None] + bias[:, None, None], 0)


def group_norm(x, weight, bias):
    groups = x.reshape(x.shape[0], GROUPS, -1)
    unit = (groups - groups.mean(2, keepdims=True)) * rr.rsqrt(groups.var(2, keepdims=True) + 1e-5)
    y = unit.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]
    return y * rr.sigmoid(y)


def upsample(x):  # bilinear, to twice the size
    def neighbours(size):
        i = rr.arange(2 * size)
        share = np.where(i % 2 == 0, np.float32(0.75), np.float32(0.25))
        return np.maximum((i - 1) // 2, 0), np.minimum((i + 1) // 2, size - 1), share

    (top, bottom, down), (left, right, across) = neighbours(x.shape[2]), neighbours(x.shape[3])

    def row(y):
        return x[:, :, y[:, None], left] * (1 - across) + x[:, :, y[:, None], right] * across

    return row(top) * (1 - down[:, None]) + row(bottom) * down[:, None]


def box_overlaps(a, b):  # intersection over union, of rows of (left, top, right, bottom)
    def area(boxes):
        return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])

    sides = np.maximum(np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2]), 0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / (area(a)[:, None] + area(b) - shared)


def torch_box_overlaps(a, b):
    def area(boxes):
        return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])

    sides = (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / (area(a)[:, None] + area(b) - shared)


def _boxes(count):
    corners = uniform(count, 2)
    return torch.cat([corners, corners + 0.1 + uniform(count, 2)], 1)


CASES = [
    Case(
        convolution,
        torch_convolution,
        lambda batch, side, channels: (half(batch, side, side, channels), half(channels, 3, 3, channels)),
        *((2, 5, 16), (1, 28, 128), (64, 56, 128)),
    ),
    Case(
        depthwise_convolution,
        torch_depthwise_convolution,
        lambda batch, side, channels: (half(batch, side, side, channels), half(3, 3, channels)),
        *((2, 5, 24), (1, 28, 192), (128, 56, 192)),
    ),
    Case(
        causal_convolution,
        torch_causal_convolution,
        lambda batch, channels, length: (half(batch, channels, length), half(channels, 4)),
        *((2, 5, 40), (1, 1536, 128), (8, 4096, 2048)),
    ),
    Case(
        max_pool,
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        lambda batch, channels, side: (normal(batch, channels, side, side),),
        *((2, 3, 11), (1, 64, 112), (64, 64, 112)),
    ),
    Case(
        average_pool,
        lambda x: functional.avg_pool2d(x, 2),
        lambda batch, channels, side: (normal(batch, channels, side, side),),
        *((2, 3, 10), (1, 128, 56), (128, 128, 56)),
    ),
    Case(
        batch_norm,
        lambda x, weight, bias: functional.batch_norm(x, None, None, weight, bias, training=True).relu(),
        lambda batch, channels, side: (normal(batch, channels, side, side), normal(channels), normal(channels)),
        *((3, 5, 6), (8, 256, 14), (128, 128, 56)),
    ),
    Case(
        group_norm,
        lambda x, weight, bias: functional.silu(functional.group_norm(x, GROUPS, weight, bias)),
        lambda batch, channels, side: (half(batch, channels, side, side), half(channels), half(channels)),
        *((1, 64, 3), (2, 1280, 16), (32, 320, 64)),
    ),
    Case(
        upsample,
        lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda batch, channels, side: (normal(batch, channels, side, side),),
        *((2, 3, 5), (1, 64, 32), (16, 256, 64)),
    ),
    Case(box_overlaps, torch_box_overlaps, lambda n: (_boxes(n), _boxes(n)), (37,), (500,), (8000,)),
]
