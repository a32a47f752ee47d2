"""Whatever is done to a file, reading it gives a result or one of our errors, within a cap on memory and time.

ROCROLLER_MUTANTS sets how many damaged copies of each file are tried."""

import copy
import faulthandler
import functools
import json
import multiprocessing
import os
import resource
import signal
import traceback
from contextlib import suppress
from random import Random

import msgpack
import numpy as np
import pytest
import yaml

import rocroller as rr
from rocroller.amdgpu.assembly import disassemble
from rocroller.compiler import files
from rocroller.compiler.listings import parse_yaml
from tests.judges.llvm import sections

MUTANTS = int(os.environ.get("ROCROLLER_MUTANTS", "150"))
MOST_SECONDS, MOST_BYTES = 5, 1 << 30  # for each mutant
ODD_VALUES = (None, True, -1, 0, 1, 65537, 2**31 - 1, 2**64 - 1, 1e300, float("nan"), "", "$e0", "x", [], {}, [[]])
X = np.arange(8, dtype=np.float32)


@rr.kernel(tile=64)
def shifted_sum(x, count):
    for _ in rr.range(count):
        x[1:] = x[:-1]
    return x[x.argmax()]


def _attempt_all(read, mutants, report):
    with open("/proc/self/statm") as usage:
        used = int(usage.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MOST_BYTES,) * 2)
    faulthandler.register(signal.SIGVTALRM, chain=True)
    accepted, escaped = 0, {}
    for number, mutant in enumerate(mutants):
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
        try:
            with suppress(rr.Error):
                read(mutant)
                accepted += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            escaped.setdefault(f"{place.filename}:{place.lineno}", f"mutant {number}: {error!r:.200}")
    report.send((accepted, escaped))


def count_accepted(read, mutants):
    """In a process of its own, which a crash or the cap on time ends."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_attempt_all, args=(read, mutants, sender))
    process.start()
    process.join()
    assert process.exitcode == 0
    accepted, escaped = receiver.recv()
    assert not escaped, "\n".join(map(str, escaped.items()))
    return accepted


def with_damaged_bytes(data, start=0, stop=None):
    random = Random(0)
    for _ in range(MUTANTS):
        damaged = bytearray(data)
        for _ in range(random.choice([1, 1, 2, 8])):
            at, size = random.randrange(start, stop or len(data)), random.choice([1, 1, 2, 4, 8])
            source = random.randrange(len(data))
            patch = random.choice([random.randbytes(size), bytes(size), b"\xff" * size, data[source : source + size]])
            damaged[at : at + len(patch)] = patch
        yield bytes(damaged[: random.randrange(len(data))] if random.random() < 0.05 else damaged)


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from _places(tree[key])


def with_damaged_parts(document):
    """Each has one part dropped, or replaced by an odd value or by another part."""
    random, document = Random(0), copy.deepcopy(document)
    places = list(_places(document))
    for _ in range(MUTANTS):
        (holder, key), (other, other_key) = random.choices(places, k=2)
        original = holder.copy()
        if random.random() < 0.15:
            del holder[key]
        else:
            holder[key] = random.choice(ODD_VALUES) if random.random() < 0.7 else copy.deepcopy(other[other_key])
        yield document
        holder.clear()
        holder.update(original) if isinstance(holder, dict) else holder.extend(original)


@pytest.fixture(scope="module")
def compiled():
    return shifted_sum.compile(X, 2, target="gfx942")


@pytest.fixture(scope="module")
def launch():
    """A code object without loops, and a function that reads one like it in every way."""
    compiled = rr.kernel(lambda x: x + 1, tile=64).compile(X, target="gfx942")
    (launch,) = compiled.launches(X)

    def use(code_object):
        disassemble(code_object)
        with suppress(rr.Error):
            compiled.with_code_object(code_object)
        for run in (rr.emulator.run, rr.emulator.profile):
            try:
                run(code_object, launch.kernel, launch.grid, launch.workgroup, launch.args)
            except (TypeError, ValueError) as error:  # the arguments do not suit the damaged kernel
                if launch.kernel not in str(error):
                    raise

    return compiled.code_object, use


def test_damaged_instructions(compiled):
    text = sections(compiled.code_object)[".text"][1]
    start = compiled.code_object.index(text)
    assert 0 < count_accepted(disassemble, with_damaged_bytes(compiled.code_object, start, start + 1000)) < MUTANTS


@pytest.mark.parametrize("part", ["headers", "descriptor", "tables"])
def test_damaged_code_objects(launch, part):
    code_object, use = launch
    descriptor, text = (sections(code_object)[name][1] for name in (".rodata", ".text"))
    middle = code_object.index(descriptor)
    start, stop = {
        "headers": (0, middle),
        "descriptor": (middle, middle + len(descriptor)),
        "tables": (code_object.index(text) + len(text), None),
    }[part]
    assert 0 < count_accepted(use, with_damaged_bytes(code_object, start, stop)) < MUTANTS


def test_damaged_metadata(launch):
    code_object, use = launch
    note = sections(code_object)[".note"][1]
    packed = note[20:][: int.from_bytes(note[4:8], "little")]
    metadata = msgpack.unpackb(packed)
    del metadata["amdhsa.target"], metadata["amdhsa.version"]  # which leaves room for longer values

    def mutants():
        for damaged in with_damaged_parts(metadata):
            if (room := len(packed) - len(msgpack.packb({**damaged, "": "." * 32}))) >= 0 and room < 224:
                yield code_object.replace(packed, msgpack.packb({**damaged, "": "." * (32 + room)}))

    assert 0 < count_accepted(use, mutants()) < MUTANTS


def test_damaged_ptx():
    compiled = shifted_sum.compile(X, 2, target="sm_80")
    mutants = [
        *with_damaged_bytes(compiled.code_object),
        b".entry x(" * 100_000,
        b".entry x(" + b".u32 " * 10**5 + b")",
    ]
    assert 0 < count_accepted(compiled.with_code_object, mutants) < MUTANTS


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "saved").write_bytes(data)
        return rr.Compiled.load(tmp_path / "saved")

    return load


def test_a_saved_kernel_with_damaged_bytes_is_never_accepted(compiled, load):
    _, (data, _) = compiled.__reduce__()
    assert count_accepted(load, (each for each in with_damaged_bytes(data) if each != data)) == 0


def test_a_saved_kernel_with_a_sound_checksum_and_damaged_parts(compiled, load, monkeypatch):
    document, code_object = files.unpack(compiled.__reduce__()[1][0])
    assert 0 < count_accepted(load, (files.pack(each, code_object) for each in with_damaged_parts(document))) < MUTANTS
    monkeypatch.setattr(json, "dumps", lambda text, **_: text)
    assert count_accepted(load, [files.pack(text, b"") for text in ("[" * 10**6, "9" * 10**6, "")]) == 0


def test_damaged_yaml():
    text = rr.kernel(lambda x: x + 1).compile(X, target="gfx942").yaml("trace")
    dump = functools.partial(yaml.dump, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False)
    assert 0 < count_accepted(parse_yaml, map(dump, with_damaged_parts(yaml.safe_load(text)))) < MUTANTS
    damaged = (each.decode(errors="surrogateescape") for each in with_damaged_bytes(text.encode()))
    assert count_accepted(parse_yaml, damaged) < MUTANTS


def test_yaml_that_nests_or_repeats_without_bound():
    doubling = "".join(f"  n{n + 1}: &n{n + 1} [*n{n}, *n{n}]\n" for n in range(60))
    texts = "[" * 10**6, "- " * 10**6, f"target: gfx942\ndefinitions:\n  n0: &n0 [0]\n{doubling}value: 0"
    assert count_accepted(parse_yaml, texts) == 0
