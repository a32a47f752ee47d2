"""Runs a program in every way that there is, and says which stage first went wrong."""

import re
import signal
import warnings
from contextlib import contextmanager, suppress
from random import Random

import numpy as np

import rocroller as rr
from rocroller.compiler import targets
from rocroller.compiler.arguments import Arguments
from rocroller.ir.evaluate import evaluate
from rocroller.ir.nodes import Buffer
from rocroller.ir.verify import verify
from rocroller.passes import pipeline
from rocroller.runtime import devices
from tests.generator import oracle
from tests.generator.programs import REFUSALS

_ROUGH_TOLERANCE = 1e-4  # NumPy's own float32 sums of 20,000 terms are no closer
_MOST_SECONDS = 60


class Fault(AssertionError):
    def __init__(self, stage, cause):
        super().__init__(f"{stage}: {cause}")
        self.stage = stage
        self.kind = stage, re.sub(r"\d+", "", cause.partition("\n")[0])[:24]


class DoesNotFit(Exception):
    """The program's own tiles or options ask for more than the chip has."""


@contextmanager
def _blaming(stage):
    def give_up(*_):
        raise TimeoutError(f"no end after {_MOST_SECONDS} s of CPU")

    handler = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Fault, DoesNotFit):
        raise
    except rr.ResourceError as error:
        raise DoesNotFit(str(error)) from error
    except Exception as error:
        raise Fault(stage, f"{type(error).__name__}: {error}") from error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def _compare(outcome, expected, rounding):
    assert outcome.keys() == expected.keys()
    for name, wanted in expected.items():
        ours, theirs = np.asarray(outcome[name]), np.asarray(oracle.plain(wanted))
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{name} has the wrong type or shape"
        if oracle.is_float(ours.dtype):
            tolerance = rounding if isinstance(wanted, oracle.Exact) else _ROUGH_TOLERANCE
            is_right = np.isclose(ours.astype(float), theirs.astype(float), tolerance, tolerance, equal_nan=True)
        else:
            is_right = ours == theirs
        if not is_right.all():
            at = tuple(np.argwhere(~is_right)[0].tolist())
            raise AssertionError(f"wrong values\n{(~is_right).sum()} in {name}; at {at}, {ours[at]} for {theirs[at]}")


class Trial:
    def __init__(self, program, expected):
        self.program, self.expected = program, expected
        self._kernel = rr.kernel(program.function(rr), **program.options)
        self.kernel = self._kernel if program.grid is None else self._kernel[program.grid]

    def check(self, stage, run):
        with _blaming(stage):
            _compare(self.program.outcome(run), self.expected, self.program.tolerance)

    def _traced(self, args):
        return self._kernel._traces.find(Arguments(self._kernel._parameters, args, {}, self.program.grid))

    def evaluate(self, stage, lowered):
        def run(*args):
            trace, operands, values = self._traced(args)
            arrays = evaluate(lowered, values, {buffer: operand.array for buffer, operand in operands.items()})
            assert not arrays.get("status", np.zeros(0)).any(), "a check failed"
            return [arrays[leaf.name] if isinstance(leaf, Buffer) else leaf for leaf in trace.result or ()]

        self.check(stage, run)

    def compile(self, target):
        compiled = []
        self.program.outcome(lambda *args: compiled.append(self.kernel.compile(*args, target=target)))
        return compiled[0]

    def each_pass(self, target):
        """Evaluate the trace, and the program after each pass that changes it."""
        found = []
        with _blaming("trace"):
            self.program.outcome(lambda *args: found.extend(self._traced(args)))
        trace, _, values = found
        lowered, request, shrink = trace.program, trace.request(targets.named(target), values), 0
        self.evaluate("trace", lowered)
        with suppress(Exception):  # it comes again below, from its pass
            shrink = trace.lowering(request.target, values).code.shrink
        context = request.context(shrink)
        for step in pipeline.PIPELINE:
            with _blaming(step.__name__):
                before, lowered = lowered, step(lowered, context)
                verify(lowered, values, step.__name__)
            if lowered is not before:
                self.evaluate(step.__name__, lowered)

    @contextmanager
    def _naming_the_pass(self, target):
        try:
            yield
        except Fault as fault:
            if not isinstance(fault.__cause__, TimeoutError):
                self.each_pass(target)
            raise

    def on_device(self, name):
        """Then the same code gets other arguments, which it must refuse or get right."""
        target = devices.named(name).architecture
        with self._naming_the_pass(target), rr.device(name):
            self.check("back end", self.kernel)
            compiled = self.compile(target)
        other = self.program.varied(Random(self.program.seed))
        try:
            expected = other.expected()
        except REFUSALS:
            return compiled
        with _blaming("guards"), rr.device(name), suppress(rr.GuardError):
            _compare(other.outcome(compiled), expected, other.tolerance)
        return compiled

    def in_lanes(self, target):
        """For a target that nothing here can run."""
        with self._naming_the_pass(target), _blaming("back end"):
            compiled = self.compile(target)
            self.evaluate("lanes", compiled._lowering.after())
        return compiled


def shrunk(program, examine, fault):
    """A smaller program with the same kind of fault. `examine` takes a Trial."""

    def fails(candidate):
        try:
            expected = candidate.expected(rehearses=True) and candidate.expected()
            examine(Trial(candidate, expected))
        except Fault as other:
            return other.kind == fault.kind
        except (*REFUSALS, DoesNotFit, NameError, SyntaxError):
            pass
        return False

    while smaller := next(filter(fails, _simpler(program)), None):
        program = smaller
    return program


def _simpler(program):
    lines = program.lines
    depths = [len(line) - len(line.lstrip()) for line in lines]
    for first in reversed(range(len(lines))):
        start = first + lines[first].lstrip().startswith("@")
        stop = next((at for at in range(start + 1, len(lines)) if depths[at] <= depths[first]), len(lines))
        if re.match(r" *(i\d+\[|def )", lines[first]):  # a loop that lost its counter would never end
            continue
        name = re.escape(lines[first].split()[0])
        rest = [re.sub(rf"\b{name}\b,? ?", "", x) if x.startswith("return") else x for x in lines[stop:]]
        yield program._replace(lines=(*lines[:first], *rest))
    used = tuple(each for each in program.arguments if re.search(rf"\b{each.name}\b", "\n".join(lines)))
    if used != program.arguments:
        yield program._replace(arguments=used)
    for name in program.options:
        yield program._replace(options={key: value for key, value in program.options.items() if key != name})
    for place, each in enumerate(program.arguments):
        if each != (tidy := each._replace(layout="C", has_extremes=False, overlaps=None)):
            yield program._replace(arguments=(*program.arguments[:place], tidy, *program.arguments[place + 1 :]))
