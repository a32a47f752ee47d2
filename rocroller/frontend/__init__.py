"""Runs a user's function on proxies, and records the program and the guards under which it holds."""

from rocroller.frontend import language
from rocroller.frontend.entry import NumberArgument, Traced, reference, trace
from rocroller.frontend.state import is_tracing

__all__ = ["NumberArgument", "Traced", "is_tracing", "language", "reference", "trace"]
