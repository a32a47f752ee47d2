"""Every elementwise operation and cast, written once in terms of a target's primitives.

Expansions have no control flow and touch no memory. They assume that each primitive rounds by itself (a back end must
not contract them), and that all but the native ones keep subnormals."""

from rocroller.passes.expansions.accuracy import Accuracy
from rocroller.passes.expansions.expand import expand_elementwise, lower_elementwise, lower_index_quotient

__all__ = ["Accuracy", "expand_elementwise", "lower_elementwise", "lower_index_quotient"]
