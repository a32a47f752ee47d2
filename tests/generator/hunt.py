"""`python -m tests.generator.hunt --start 0 --count 1000` tries that many programs, and prints those that fail."""

import argparse
import functools
import itertools
import os
import sys
import time
import traceback
from collections import Counter
from random import Random

from rocroller.ir.errors import DeviceError
from rocroller.runtime import devices
from tests.generator.judging import DoesNotFit, Fault, Trial, shrunk
from tests.generator.writing import KINDS, generate
from tests.judges import docket, llvm

_BATCH = 50  # of code objects, since starting LLVM costs the most


@functools.cache
def _gpu():
    try:
        return devices.named("cuda:0").name
    except DeviceError:
        return None


def examine(trial, seed, device=None):
    """Every program runs on an emulator, and on an NVIDIA GPU if there is one. They take turns at the slower checks.

    Gives what was compiled."""
    if device:
        return [trial.on_device(device)]
    target = devices.AMD_ARCHITECTURES[seed % 3]
    compiled = [trial.on_device(f"emulator:{target}")]
    if _gpu():
        trial.on_device(_gpu())
    if seed % 5 == 0:
        compiled.append(trial.in_lanes("sm_90" if seed % 2 else "sm_80"))
    if seed % 10 == 1:
        trial.check("reference", trial.kernel.reference)
    if seed % 20 == 2:
        trial.each_pass(target)
    return compiled


def _judge(batch):
    """The seeds whose code LLVM or ptxas objects to."""
    amd = {(each.assembly, each.code_object, each.target): seed for seed, each in batch if each.target[0] == "g"}
    checks = [(seed, docket.assert_ptxas_accepts, [each.assembly]) for seed, each in batch if each.target[0] == "s"]
    try:
        llvm.assert_llvm_agrees_on_all(amd)
    except (AssertionError, llvm.pytest.fail.Exception):
        checks += [(seed, llvm.assert_llvm_agrees, case) for case, seed in amd.items()]
    for seed, check, args in checks:
        try:
            check(*args)
        except (AssertionError, llvm.pytest.fail.Exception) as error:
            print(f"\nSeed {seed}: {error}")
            yield seed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=int(time.time()), help="the first seed; by default, the time")
    parser.add_argument("--count", type=int, help="by default, until Ctrl-C")
    parser.add_argument("--judge", type=int, default=7, metavar="N", help="LLVM and ptxas see every Nth; 0 for none")
    parser.add_argument("--kind", choices=sorted(set(KINDS)), help="by default, a mixture")
    parser.add_argument("--device", help="run on this one alone, such as cuda:0")
    parser.add_argument("--shrink", action="store_true", help="make each failing program smaller")
    options = parser.parse_args()
    os.environ.update(ROCROLLER_CACHE_DIR="", ROCROLLER_VERIFY="0")
    tally, batch = Counter(), []
    for seed in itertools.islice(itertools.count(options.start), options.count):
        program, expected = generate(Random(seed), options.kind)
        try:
            compiled = examine(Trial(program, expected), seed, options.device)
            batch += [(seed, each) for each in compiled if each.kernels and options.judge and not seed % options.judge]
            tally["passed"] += 1
        except DoesNotFit as error:
            print(f"\nSeed {seed} does not fit: {error}")
            tally["did not fit"] += 1
        except Fault as fault:
            if options.shrink:
                program = shrunk(program, functools.partial(examine, seed=seed, device=options.device), fault)
                traceback.print_exception(fault.__cause__, limit=-6, file=sys.stdout)
            print(f"\nSeed {seed} fails in {fault}\n{program}")
            tally["failed"] += 1
        is_last = seed + 1 - options.start == options.count
        if len(batch) >= _BATCH or is_last:
            tally["objections of LLVM and ptxas"] += len(list(_judge(batch)))
            batch.clear()
        if is_last or (seed + 1 - options.start) % 100 == 0:
            print(f"Seeds {options.start} to {seed}, {time.process_time():.0f} s of CPU: {dict(tally)}", flush=True)
    return bool(tally["failed"] or tally["objections of LLVM and ptxas"])


if __name__ == "__main__":
    sys.exit(main())
