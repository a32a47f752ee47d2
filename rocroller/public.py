"""The names that `import rocroller as rr` gives."""

from ml_dtypes import (
    bfloat16,
    float4_e2m1fn,
    float6_e2m3fn,
    float6_e3m2fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    int4,
    uint4,
)
from numpy import bool, float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64

from rocroller.compiler.arguments import spec
from rocroller.compiler.compiled import Compiled
from rocroller.compiler.kernel import Kernel, kernel
from rocroller.frontend import language
from rocroller.frontend.language import *  # noqa: F403
from rocroller.ir.config import Config
from rocroller.ir.errors import (
    CodeObjectError,
    CompilerBug,
    DeviceError,
    Error,
    FileError,
    GuardError,
    KernelAssertionError,
    KernelFault,
    ResourceError,
    TargetError,
    TraceError,
)
from rocroller.runtime.arrays import Array
from rocroller.runtime.devices import device, synchronize
from rocroller.runtime.frameworks import asarray
from rocroller.tools.profiling import profile
from rocroller.tools.tuning import tune

__all__ = ["Array", "Compiled", "Config", "Kernel", "asarray", "device", "kernel", "profile", "spec", "synchronize"]
__all__ += ["tune"]
__all__ += ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
__all__ += ["bfloat16", "float16", "float32", "float64"]
__all__ += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
__all__ += ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "int4", "uint4"]
__all__ += ["Error", "FileError", "GuardError", "ResourceError", "TargetError", "TraceError"]
__all__ += ["CodeObjectError", "CompilerBug", "DeviceError", "KernelAssertionError", "KernelFault"]
__all__ += language.__all__
