"""Operations along the last axis, with their gradients. Each works in float32 at least, and rounds once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import rocroller as rr

IGNORED_LABEL = -100


def kernel_with(backward: Callable[..., Any]) -> Callable[[Callable[..., Any]], rr.Kernel]:
    return lambda function: rr.kernel(function).with_backward(backward)


def widened(x: Any) -> Any:
    return x.astype(rr.float64 if x.dtype == rr.float64 else rr.float32)


def _row_mean(x: Any) -> Any:
    return x.mean(-1, keepdims=True)


def _sum_of_rows(x: Any, like: Any) -> Any:
    return x.sum(tuple(range(x.ndim - 1))).astype(like.dtype)


@rr.kernel
def softmax_backward(gradient: Any, result: Any, x: Any) -> Any:
    weighted = widened(gradient) * result
    return (weighted - result * weighted.sum(-1, keepdims=True)).astype(x.dtype)


@kernel_with(softmax_backward)
def softmax(x: Any) -> Any:
    weights = np.exp(widened(x) - x.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(x.dtype)


def _normalised(x: Any, epsilon: float, is_centred: bool) -> tuple[Any, Any]:
    """The rows at unit scale, and the factor that brought them there."""
    centred = widened(x) - _row_mean(widened(x)) if is_centred else widened(x)
    factor = rr.rsqrt(_row_mean(centred * centred) + epsilon)
    return centred * factor, factor


@rr.kernel
def layer_norm_backward(gradient: Any, result: Any, x: Any, weight: Any, bias: Any, epsilon: float = 1e-5) -> Any:
    (normal, factor), weighted = _normalised(x, epsilon, True), widened(gradient) * weight
    dx = factor * (weighted - _row_mean(weighted) - normal * _row_mean(weighted * normal))
    return dx.astype(x.dtype), _sum_of_rows(gradient * normal, weight), _sum_of_rows(widened(gradient), bias)


@kernel_with(layer_norm_backward)
def layer_norm(x: Any, weight: Any, bias: Any, epsilon: float = 1e-5) -> Any:
    return (_normalised(x, epsilon, True)[0] * weight + bias).astype(x.dtype)


@rr.kernel
def rms_norm_backward(gradient: Any, result: Any, x: Any, weight: Any, epsilon: float = 1e-6) -> Any:
    (normal, factor), weighted = _normalised(x, epsilon, False), widened(gradient) * weight
    dx = factor * (weighted - normal * _row_mean(weighted * normal))
    return dx.astype(x.dtype), _sum_of_rows(gradient * normal, weight)


@kernel_with(rms_norm_backward)
def rms_norm(x: Any, weight: Any, epsilon: float = 1e-6) -> Any:
    return (_normalised(x, epsilon, False)[0] * weight).astype(x.dtype)


def _log_softmax(logits: Any) -> Any:
    shifted = widened(logits) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _is_label(logits: Any, labels: Any) -> Any:
    return rr.arange(logits.shape[-1]) == labels[..., None]


@rr.kernel
def cross_entropy_backward(gradient: Any, result: Any, logits: Any, labels: Any) -> Any:
    slopes = (np.exp(_log_softmax(logits)) - _is_label(logits, labels)) * gradient[..., None]
    return np.where(labels[..., None] == IGNORED_LABEL, 0, slopes).astype(logits.dtype)


@kernel_with(cross_entropy_backward)
def cross_entropy(logits: Any, labels: Any) -> Any:
    """Each row's loss, in float32 at least. It is zero where the label is -100."""
    is_known = ((labels >= 0) & (labels < logits.shape[-1])) | (labels == IGNORED_LABEL)
    rr.check(is_known.all(), "each label must be a class, or -100")
    return np.where(_is_label(logits, labels), -_log_softmax(logits), 0).sum(-1)


def _rotated(x: Any, positions: Any, base: float, direction: int) -> Any:
    real, imaginary = np.split(widened(x), 2, axis=-1)
    half = real.shape[-1]
    angles = positions[..., None, None].astype(real.dtype) * base ** (rr.arange(half, dtype=real.dtype) / -half)
    cos, sin = np.cos(angles), direction * np.sin(angles)
    return np.concatenate([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=-1).astype(x.dtype)


@rr.kernel
def _rotary_embedding_backward(gradient: Any, result: Any, x: Any, positions: Any, base: float = 10_000.0) -> Any:
    return _rotated(gradient, positions, base, -1)


@kernel_with(_rotary_embedding_backward)
def rotary_embedding(x: Any, positions: Any, base: float = 10_000.0) -> Any:
    """Turns the two halves of each head of x (..., heads, depth) by the angles of its integer position (...)."""
    return _rotated(x, positions, base, 1)
