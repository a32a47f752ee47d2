"""Runs a function eagerly on arrays of any framework and device, by way of NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller import frontend
from rocroller.compiler.arguments import Arguments
from rocroller.frontend import trees
from rocroller.ir import dtypes
from rocroller.ir.config import Config
from rocroller.runtime import arrays, devices
from rocroller.runtime.call import leading_framework
from rocroller.runtime.frameworks import NUMPY, Operand
from rocroller.runtime.staging import mirrored


def run_reference(function: Callable[..., Any], arguments: Arguments, config: Config) -> Any:
    arguments.refuse_specs()
    operands = [leaf for leaf in arguments.leaves if isinstance(leaf, Operand)]
    for each in operands:
        each.framework.admit(each.array, each.label)
    framework = leading_framework(operands)
    home = next((each.home for each in operands if each.home), devices.Emulator(devices.DEFAULT_ARCHITECTURE))
    views = {id(each.array): each.view for each in operands if each.framework is not NUMPY or each.is_copied}
    with mirrored(views) as mirrors:
        args, kwargs = trees.map_leaves(lambda leaf: mirrors.get(id(leaf), leaf), (arguments.args, arguments.kwargs))
        result = frontend.reference(function, args, kwargs, config, arguments.grid)
    for each in operands:
        if each.is_copied:
            NUMPY.used(each, written=each.view.writable)
    originals = {id(mirrors.get(id(each.array), each.array)): each.array for each in operands}

    def returned(leaf: Any) -> Any:
        if id(leaf) in originals:
            return originals[id(leaf)]
        is_array = framework is not NUMPY and isinstance(leaf, np.ndarray) and leaf.dtype in dtypes.SUPPORTED
        return framework.adopt(arrays.copy_to(leaf, home)) if is_array else leaf

    return trees.map_leaves(returned, result)
