"""A compiled kernel as text: the choices behind it in sentences, and its program in YAML."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rocroller.compiler import encoding, targets
from rocroller.compiler.lowering import Lowering
from rocroller.ir.errors import FileError
from rocroller.ir.expr import evaluate
from rocroller.ir.limits import MOST_FILE_BYTES
from rocroller.ir.nodes import Program
from rocroller.ir.target import Target

_DEEPEST_YAML = 64  # a node is a definition of its own, so a program's nesting adds nothing


def explain(made: Lowering) -> str:
    notes = list(dict.fromkeys(made.code.notes))
    if made.code.shrink:
        notes.append(f"Tiles are smaller than the first choice: {made.code.shrink} larger did not fit {made.target}.")
    sections = {
        "GPU kernels": list(_kernels(made)),
        "Choices": notes,
        "The code assumes that": [guard.reason for guard in made.required],
        "Other code would be chosen unless": [guard.reason for guard in made.guards if not guard.required],
    }
    lines = [f"{made.code.plan.name}, compiled for {made.target}"]
    for title, items in sections.items():
        lines += ["", f"{title}:", *[f"  {item}" for item in dict.fromkeys(items)]] if items else []
    return "\n".join(lines) + "\n"


def _kernels(made: Lowering) -> Iterator[str]:
    launches = {launch.kernel: launch for launch in made.executable.launches}
    for kernel in made.code.kernels:
        launch = launches[kernel.name]
        try:
            count = evaluate(launch.workgroups, made.request.values)
            workgroups = f"{count:,} workgroup{'s' * (count != 1)}"
        except KeyError:  # it depends on the trip of a loop on the host
            workgroups = "workgroups"
        facts = [f"{workgroups} of {launch.workgroup} workitems", f"{kernel.lds_bytes:,} bytes of shared memory"]
        if kernel.vgprs is not None and kernel.sgprs is not None:
            from rocroller.amdgpu.timing.chips import occupancy

            *_, limit = occupancy(made.target.name, launch.workgroup, kernel.vgprs, kernel.sgprs, kernel.lds_bytes)
            facts.append(f"{kernel.vgprs} vector and {kernel.sgprs} scalar registers, {kernel.spills} spilled")
            facts.append(f"{kernel.occupancy} waves per SIMD, limited by {limit}")
        yield f"{kernel.name}: {'; '.join(facts)}."


def _instructions(target: Target) -> dict[str, Any]:
    instructions = (*target.matrix_instructions, *target.shared_reads)
    return {f"{each!r}#{place}": each for place, each in enumerate(instructions)}


def format_yaml(program: Program, target: Target) -> str:
    import yaml

    document = {"target": target.name, **encoding.encode(program, _instructions(target))}
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(document, Dumper=dumper, sort_keys=False, default_flow_style=None, width=120)


def parse_yaml(text: str) -> Program:
    """The program that `Compiled.yaml` wrote."""
    import yaml

    loader, depth = getattr(yaml, "CSafeLoader", yaml.SafeLoader), 0
    try:
        if len(text) > MOST_FILE_BYTES:
            raise ValueError(f"it is longer than {MOST_FILE_BYTES >> 20} MiB")
        for event in yaml.parse(text, loader):  # loading recurses in C, and decoding would expand each alias
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST_YAML or isinstance(event, yaml.AliasEvent):
                raise ValueError("it nests too deeply, or has an alias")
        document = yaml.load(text, loader)
        program = encoding.decode(document, _instructions(targets.named(document["target"])))
    except (yaml.YAMLError, *encoding.DECODING_ERRORS) as error:
        raise FileError.at(f"The text is not a program's YAML ({error!r}).") from None
    if not isinstance(program, Program):
        raise FileError.at("The YAML holds no program.")
    return program
