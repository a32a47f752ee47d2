"""Triton's versions of the thirty kernels in `benchmarks/wide`, under the same names."""

from benchmarks.peers.wide import images, learning, ordering, physics
from benchmarks.peers.wide.launching import PEERS

__all__ = ["PEERS", "images", "learning", "ordering", "physics"]
