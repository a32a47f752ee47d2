"""Builds a shared library whose functions call Python."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# A signature has a letter for each parameter.
_TYPES = {
    "p": ("void *", ctypes.c_void_p),
    "z": ("unsigned long long", ctypes.c_uint64),
    "u": ("unsigned", ctypes.c_uint),
    "i": ("int", ctypes.c_int),
    "b": ("unsigned char", ctypes.c_ubyte),
}


def _definition(name, signature):
    types = [_TYPES[letter][0] for letter in signature]
    parameters = ", ".join(f"{kind} a{n}" for n, kind in enumerate(types)) or "void"
    arguments = ", ".join(f"a{n}" for n in range(len(types)))
    return f"long (*python_{name})({parameters});\nlong {name}({parameters}) {{ return python_{name}({arguments}); }}\n"


def c_compiler():
    return ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]


class Library:
    """Once it is loaded, `dlopen` finds it by its name. Each function calls `answer(name, *args)`."""

    def __init__(self, file_name, signatures, answer):
        self._folder = tempfile.TemporaryDirectory()
        source, path = Path(self._folder.name, "library.c"), Path(self._folder.name, "lib", file_name)
        path.parent.mkdir()
        source.write_text("".join(map(_definition, signatures, signatures.values())))
        subprocess.run([*c_compiler(), "-shared", "-fPIC", f"-Wl,-soname,{file_name}", source, "-o", path], check=True)
        self.path, self.dll, self._callbacks = path, ctypes.CDLL(str(path)), []
        for name, signature in signatures.items():
            prototype = ctypes.CFUNCTYPE(ctypes.c_long, *[_TYPES[letter][1] for letter in signature])
            self._callbacks.append(prototype(functools.partial(answer, name)))
            ctypes.c_void_p.in_dll(self.dll, f"python_{name}").value = address_of(self._callbacks[-1])


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value
