"""Lane programs built by hand, and run both by the NumPy evaluator and, compiled, on the emulator."""

import numpy as np

from rocroller import emulator
from rocroller.amdgpu.assembly import disassemble
from rocroller.amdgpu.backend import compile_kernel
from rocroller.amdgpu.code_object import read_code_object, write_code_object
from rocroller.amdgpu.machine import Instruction, Label
from rocroller.amdgpu.targets import TARGETS
from rocroller.ir import dtypes, ops
from rocroller.ir.builder import Builder
from rocroller.ir.config import Config
from rocroller.ir.errors import Line
from rocroller.ir.evaluate import evaluate
from rocroller.ir.expr import Var
from rocroller.ir.nodes import Buffer, Node, Program, Region, parameters_like
from rocroller.ir.plan import Launch, Scalar


def size_of(value):
    return value.dtype.itemsize * (value.shape[0] if value.shape else 1)


def aligned_copy(array):
    raw = np.empty(array.nbytes + 256, np.uint8)
    copy = raw[-raw.ctypes.data % 256 :][: array.nbytes].view(array.dtype)
    copy[:] = array.reshape(-1)
    return copy


class Lanes(Builder):
    def __init__(self, target, workgroup=64, workgroups=1, shared_bytes=0):
        super().__init__()
        self.line = Line("lanes.py", 1)  # by which the emulator knows to apply its safe rules
        self.target = TARGETS[target]
        self.workgroup, self.workgroups, self.shared_bytes = workgroup, workgroups, shared_bytes
        self.arguments, self.given = [], []
        self.true, self.zero = self.constant(True, dtypes.bool_), self.constant(0, dtypes.int32)
        self.item = self.emit(ops.WORKITEM_ID, (), dtypes.int32)
        self.group = self.emit(ops.WORKGROUP_ID, (), dtypes.int32)
        self.count = workgroup * workgroups

    def array(self, array):
        self.arguments.append(Buffer.argument(f"array{len(self.given)}", array.dtype, 1))
        self.given.append(array)
        return self.arguments[-1]

    def scalar(self, value, dtype):
        self.arguments.append(Scalar(Var(f"scalar{len(self.given)}"), dtype))
        self.given.append(dtypes.convert(value, dtype))
        return self.emit(ops.ARGUMENT, (), dtype, index=len(self.given) - 1)

    def own_place(self, size, wide=False):
        """The two offsets of each workitem's own element."""
        parts = self.apply(ops.MULTIPLY, self.group, self.workgroup * size), self.apply(ops.MULTIPLY, self.item, size)
        return [self.cast(part, dtypes.int64) for part in parts] if wide else parts

    def read(self, buffer, dtype, shape=(), active=None, immediate=0, wide=False):
        place = self.own_place(dtype.itemsize * (shape[0] if shape else 1), wide)
        args = (*place, active or self.true)
        return self.emit(ops.GLOBAL_LOAD, args, dtype, shape, buffer=buffer, immediate=immediate)

    def write(self, buffer, value, active=None, immediate=0, wide=False):
        args = (*self.own_place(size_of(value), wide), active or self.true, value)
        self.emit(ops.GLOBAL_STORE, args, buffer=buffer, immediate=immediate)

    def input(self, array):
        """A value with an element, or a row of words, for each workitem."""
        return self.read(self.array(array), array.dtype, array.shape[1:])

    def output(self, *values):
        """Store values of one type in a new array."""
        values = [self.as_number(value) for value in values]
        step = self.count * size_of(values[0])
        buffer = self.array(np.zeros(len(values) * step, np.uint8).view(values[0].dtype))
        for n, value in enumerate(values):
            self.write(buffer, value, immediate=n * step)

    def as_number(self, value):
        if value.dtype != dtypes.bool_:
            return value
        return self.apply(ops.WHERE, value, self.constant(1, dtypes.int32), self.zero)

    def vector(self, *parts):
        return self.emit(ops.VECTOR, parts, dtypes.uint32, (sum(size_of(part) // 4 for part in parts),))

    def extract(self, vector, word, dtype=dtypes.uint32):
        return self.emit(ops.EXTRACT, (vector,), dtype, word=word)

    def multiply(self, operand, a, b, c, instruction=None):
        instruction = instruction or next(each for each in self.target.matrix_instructions if each.operand == operand)
        return self.emit(ops.MMA, (a, b, c), dtypes.uint32, c.shape, instruction=instruction)

    def barrier(self, orders_global=False):
        self.emit(ops.BARRIER, orders_global=orders_global)

    def repeat(self, trips, initial, body):
        """A counted loop, whose body is given the trip's number and the carried values."""

        def trip(number, *carried):
            results = body(number, *carried)
            following = self.apply(ops.ADD, number, 1)
            return self.apply(ops.LESS, following, trips), following, *results

        initial = (self.zero, *initial)
        enter = self.apply(ops.LESS, self.zero, trips)
        region = self.record(parameters_like(initial), trip)
        return self.nest(ops.WHILE, (enter, *initial), [region], parameters_like(initial))[1:]

    def branch(self, condition, then, otherwise):
        arms = [self.record((), arm) for arm in (then, otherwise)]
        return self.nest(ops.BRANCH, (condition,), arms, parameters_like(arms[0].yields))

    def program(self):
        buffers = tuple(each for each in self.arguments if isinstance(each, Buffer))
        launch = Launch(
            "lanes", self.workgroups, self.workgroup, tuple(self.arguments), self.shared_bytes, frozenset(buffers)
        )
        kernel = Node(ops.KERNEL, attrs={"launch": launch}, regions=(self.region,))
        return Program("lanes", buffers, Region(body=[kernel]))

    def compile(self, config=None, most=None):
        kernel = compile_kernel(self.program().body.body[0], self.target, config or Config(), most)
        return write_code_object([kernel], self.target.name)

    def fresh_arguments(self):
        return [aligned_copy(each) if isinstance(each, np.ndarray) else each for each in self.given]

    def expected(self):
        given = dict(zip(self.arguments, self.fresh_arguments(), strict=True))
        arrays = {each: value for each, value in given.items() if isinstance(each, Buffer)}
        numbers = {each.value.key: value for each, value in given.items() if isinstance(each, Scalar)}
        evaluate(self.program(), numbers, arrays)
        return list(arrays.values())

    def run(self, code_object):
        given = self.fresh_arguments()
        emulator.run(code_object, "lanes", self.workgroups, self.workgroup, given)
        return [each for each in given if isinstance(each, np.ndarray)]

    def check(self, config=None, most=None, rtol=0.0, atol=0.0):
        """The compiled program leaves every array as the evaluator does. Gives the code object."""
        code_object = self.compile(config, most)
        for n, (actual, wanted) in enumerate(zip(self.run(code_object), self.expected(), strict=True)):
            if wanted.dtype in dtypes.FLOATS:
                with np.errstate(invalid="ignore"):
                    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
                np.testing.assert_allclose(actual, wanted, rtol, atol, err_msg=f"array {n}")
            else:
                np.testing.assert_array_equal(actual, wanted, err_msg=f"array {n}")
        return code_object


def for_llvm(code_object):
    return disassemble(code_object), code_object, read_code_object(code_object).processor


def mnemonics(code_object, in_loop=False):
    """Of the whole kernel, or of its last loop."""
    code = read_code_object(code_object).kernel("lanes").code
    if in_loop:
        places = {item: n for n, item in enumerate(code) if isinstance(item, Label)}
        branches = [(n, item) for n, item in enumerate(code) if isinstance(item, Instruction) and item.operands]
        end, back = [(n, item) for n, item in branches if places.get(item.operands[0], n) < n][-1]
        code = code[places[back.operands[0]] : end + 1]
    return [item.row.name for item in code if isinstance(item, Instruction)]
