"""Embeddings, losses and optimiser steps."""

import numpy as np
from torch.nn import functional

import rocroller as rr
from benchmarks.wide.case import Case, half, integers, normal, uniform

RATE, DECAY, FIRST, SECOND, EPSILON = 1e-2, 0.01, 0.9, 0.999, 1e-8


def embedding(table, tokens):
    return table[tokens]


def embedding_bag(table, bags):
    return table[bags].mean(1)


def embedding_gradient(table, tokens, gradient):
    np.add.at(table, tokens, gradient)


def torch_embedding_gradient(table, tokens, gradient):
    table.index_add_(0, tokens, gradient)


def _log_softmax(x):
    shifted = x - x.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def cross_entropy(logits, labels):
    return -np.take_along_axis(_log_softmax(logits), labels[:, None], 1).mean()


def distillation_loss(student, teacher):
    target = _log_softmax(teacher)
    return (np.exp(target) * (target - _log_softmax(student))).sum(1).mean()


def torch_distillation_loss(student, teacher):
    return functional.kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="batchmean", log_target=True)


def focal_loss(logits, targets):
    entropy = np.maximum(logits, 0) - logits * targets + np.log1p(np.exp(-np.abs(logits)))
    p = rr.sigmoid(logits)
    return (entropy * (p + targets - 2 * p * targets) ** 2).mean()


def torch_focal_loss(logits, targets):
    entropy, p = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none"), logits.sigmoid()
    return (entropy * (p + targets - 2 * p * targets) ** 2).mean()


def _adam_direction(weights, gradient, first, second):
    """For tensors of either library."""
    first[...] = FIRST * first + (1 - FIRST) * gradient
    second[...] = SECOND * second + (1 - SECOND) * gradient * gradient
    return first / (second**0.5 + EPSILON) + DECAY * weights


def adamw(weights, *state):
    weights -= RATE * _adam_direction(weights, *state)


def lamb(weights, *state):
    direction = _adam_direction(weights, *state)
    weights -= RATE * ((weights * weights).sum() / (direction * direction).sum()) ** 0.5 * direction


def _optimiser_state(n):
    return normal(n), normal(n), normal(n), 0.1 + uniform(n)


CASES = [
    Case(
        embedding,
        lambda table, tokens: functional.embedding(tokens, table),
        lambda rows, width, n: (half(rows, width), integers(rows, n)),
        *((50, 40, 9), (50257, 768, 128), (128256, 4096, 16384)),
    ),
    Case(
        embedding_bag,
        lambda table, bags: table[bags].mean(1),  # which compiles to one kernel, unlike functional.embedding_bag
        lambda rows, width, n, size: (normal(rows, width), integers(rows, n, size)),
        *((50, 40, 9, 5), (100_000, 64, 256, 20), (1_000_000, 128, 16384, 40)),
    ),
    Case(
        embedding_gradient,
        torch_embedding_gradient,
        lambda rows, width, n: (normal(rows, width), integers(rows, n), normal(n, width)),
        *((7, 40, 19), (50257, 768, 128), (50257, 768, 32768)),
    ),
    Case(
        cross_entropy,
        functional.cross_entropy,
        lambda n, classes: (normal(n, classes), integers(classes, n)),
        *((5, 70), (256, 1000), (2048, 50257)),
    ),
    Case(
        distillation_loss,
        torch_distillation_loss,
        lambda *shape: (normal(shape), normal(shape)),
        *((5, 70), (256, 1000), (2048, 32000)),
    ),
    Case(
        focal_loss,
        torch_focal_loss,
        lambda *shape: (normal(shape), uniform(shape)),
        *((30, 80), (1000, 80), (500_000, 80)),
    ),
    Case(adamw, adamw, _optimiser_state, (3001,), (100_000,), (1 << 25,)),
    Case(lamb, lamb, _optimiser_state, (3001,), (100_000,), (1 << 25,)),
]
