"""AMD's own runtime and code object manager, from the installation that ROCROLLER_TEST_ROCM names.

Each test has a process of its own, since this one may have loaded the stand-in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rocroller as rr
from rocroller.runtime import devices
from tests.runtime.kernels import linear

ROCM = os.environ.get("ROCROLLER_TEST_ROCM")
pytestmark = pytest.mark.skipif(not ROCM, reason="ROCROLLER_TEST_ROCM names no installation of HIP")

READ_METADATA = """
import ctypes, json, os, sys
from ctypes import byref, c_size_t, c_uint64

comgr = ctypes.CDLL(os.environ["ROCM_PATH"] + "/lib/libamd_comgr.so")
EXECUTABLE, STRING, MAP = 8, 1, 2

def call(name, *args):
    assert getattr(comgr, "amd_comgr_" + name)(*args) == 0, name

def ask(name, *args):
    call(name, *args, byref(answer := c_uint64()))
    return answer

def text(name, handle):
    call(name, handle, byref(size := c_size_t()), None)
    call(name, handle, byref(size), memory := ctypes.create_string_buffer(size.value))
    return memory.value.decode()

def read(node):
    kind, items = ask("get_metadata_kind", node).value, {}
    if kind == STRING:
        return text("get_metadata_string", node)
    if kind != MAP:
        places = range(ask("get_metadata_list_size", node).value)
        return [read(ask("index_list_metadata", node, c_size_t(place))) for place in places]
    visit = lambda key, value, _: items.update({read(c_uint64(key)): read(c_uint64(value))}) or 0
    call("iterate_map_metadata", node, ctypes.CFUNCTYPE(ctypes.c_int, *[c_uint64] * 3)(visit), None)
    return items

code, data = sys.stdin.buffer.read(), ask("create_data", EXECUTABLE)
call("set_data", data, c_size_t(len(code)), code)
metadata = read(ask("get_data_metadata", data))
for kernel in metadata["amdhsa.kernels"]:
    ask("symbol_lookup", data, kernel[".symbol"].encode())
print(json.dumps(metadata))
"""


def _python(source, stdin=b"", **environment):
    environment = os.environ | {"ROCM_PATH": ROCM, "CUDA_VISIBLE_DEVICES": ""} | environment
    if os.path.exists(own := f"{ROCM}/lib/libstdc++.so.6"):  # newer than the one that NumPy would load
        environment["LD_PRELOAD"] = own
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", source], input=stdin, env=environment, cwd=root, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="there is an AMD GPU")
@pytest.mark.parametrize("is_loaded", [False, True], ids=["from ROCM_PATH", "already loaded"])
def test_the_real_runtime_answers_no_device_and_the_emulator_runs(is_loaded):
    source = f"""
import ctypes, numpy as np, rocroller as rr
if {is_loaded}:
    ctypes.CDLL({ROCM + "/lib/libamdhip64.so"!r})
try:
    rr.device("hip:0").__enter__()
except rr.DeviceError as error:
    print(error)
print(rr.kernel(lambda x: x + 1)(np.arange(3)))
"""
    said = _python(source, ROCM_PATH="/nowhere" if is_loaded else ROCM)
    assert "hipGetDeviceCount answers hipErrorNoDevice" in said
    assert "[1 2 3]" in said


@pytest.mark.parametrize("target", devices.AMD_ARCHITECTURES)
def test_comgr_reads_the_metadata_that_our_launches_follow(target):
    args = [np.zeros(shape, np.float16) for shape in ((64, 64), (64, 64), 64)]
    compiled = rr.kernel(linear).compile(*args, target=target)
    metadata = json.loads(_python(READ_METADATA, compiled.code_object))
    assert metadata["amdhsa.target"] == f"amdgcn-amd-amdhsa--{target}"
    (kernel,), (launch,), (info,) = metadata["amdhsa.kernels"], compiled.launches(*args), compiled.kernels
    assert (kernel[".name"], int(kernel[".group_segment_fixed_size"])) == (launch.kernel, info.lds_bytes)
    assert int(kernel[".max_flat_workgroup_size"]) >= launch.workgroup[0]
    expected = [("by_value", a.nbytes) if isinstance(a, np.generic) else ("global_buffer", 8) for a in launch.args]
    assert [(each[".value_kind"], int(each[".size"])) for each in kernel[".args"]] == expected
