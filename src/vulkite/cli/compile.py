"""`vulkite compile` and `vulkite inspect`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vulkite.api import compiler
from vulkite.cli import options, terminal
from vulkite.errors import UsageError
from vulkite.program import Program, file, placement, signature
from vulkite.runtime.device import open_device
from vulkite.runtime.statistics import Statistics, statistics

if TYPE_CHECKING:
    from vulkite.graph.node import Graph


def compile(
    path: options.ModelPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, MODEL.vulkite.")
    ] = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    accumulate: options.Accumulate = None,
    device: options.Device = None,
    target: options.Target = None,
    tune: options.Tune = False,
    shapes: options.Shapes = None,
    cut_at: options.Outputs = None,
) -> None:
    """Save a program that runs without torch or onnx. With --target, this needs no GPU."""
    output = output or path.parent / f"{path.stem}.vulkite"
    options.refuse_overwriting([output], [path])
    with terminal.working("Compiling", quiet=tune):
        model = compiler.compile(
            path,
            shapes=options.parse_shapes(shapes),
            outputs=cut_at,
            precision=precision,
            keep_fp32=keep_fp32 or (),
            accumulate=accumulate,
            device=device,
            target=target,
            tune=tune,
        )
        model.save(output)
    terminal.say(f"Wrote {output}: {len(model.steps)} steps, {output.stat().st_size / 1e6:.2f} MB.")


def inspect(
    path: options.ModelPath,
    dump: Annotated[
        Path | None,
        typer.Option(
            help="Write the graph after each pass, and each step's SPIR-V and IR, in this folder."
        ),
    ] = None,
    as_json: options.Json = False,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    accumulate: options.Accumulate = None,
    device: options.Device = None,
    target: options.Target = None,
    shapes: options.Shapes = None,
    cut_at: options.Outputs = None,
) -> None:
    """Show a model's inputs, outputs, memory and steps, with what was fused into each."""
    wishes = compiler.Options(
        None,
        options.parse_shapes(shapes),
        cut_at,
        precision,
        target,
        keep_fp32=tuple(keep_fp32 or ()),
        accumulate=accumulate,
    )
    listings, graphs = {}, dict[str, str]()
    if file.is_saved_program(path):
        if wishes != compiler.Options():
            raise UsageError(f"{path} is already compiled, so it takes no compiling options.")
        program = file.read(path)
    else:
        from vulkite import lang
        from vulkite.graph import listing, passes

        def keep(name: str, graph: "Graph") -> None:
            if dump:
                graphs[name] = listing.listing(graph)

        with terminal.working("Compiling"), lang.recording() as shaders, passes.watching(keep):
            program = compiler.build(path, wishes, None if target else open_device(device)).program
        listings = {shader.spirv: shader for shader in shaders}
    if dump:
        dump.mkdir(parents=True, exist_ok=True)
        for number, (name, text) in enumerate(graphs.items()):
            (dump / f"{number:02}-{name}.graph").write_text(text, "utf-8")
        for number, step in enumerate(program.steps):
            (dump / f"{number:03}.spv").write_bytes(step.spirv)
            if step.spirv in listings:
                (dump / f"{number:03}.txt").write_text(str(listings[step.spirv]), "utf-8")
    report = _describe(program)
    if not target and not file.is_saved_program(path):
        for step, figures in zip(report["steps"], statistics(program.steps, open_device(device))):
            step |= {name: value for name, value in figures._asdict().items() if value is not None}
    if as_json:
        terminal.say_json(report)
        return
    for kind in "inputs", "outputs":
        for name, description in report[kind].items():
            terminal.say(f"{kind[:-1]} {name}: {description}")
    reported = [name for name in Statistics._fields if any(name in x for x in report["steps"])]
    rows = [
        (n, step["op"], step["dtype"], *map(step.get, reported), ", ".join(step["nodes"]))
        for n, step in enumerate(report["steps"])
    ]
    terminal.say_table(["step", "op", "type", *reported, "fused nodes"], rows)
    memory = ", ".join(f"{role} {nbytes / 1e6:.2f} MB" for role, nbytes in report["memory"].items())
    typical = "".join(f", {name} = {size}" for name, size in report["dimensions"].items())
    terminal.say(f"memory{typical}: {memory}")
    terminal.say(f"needs: {', '.join(report['features']) or 'nothing beyond Vulkan 1.1'}")


def _describe(program: Program) -> dict[str, Any]:
    dimensions, memory = signature.typical_dimensions(program), {}
    for role in "weights", "activation", "input", "output":
        memory[role] = sum(placement.place_role(program, role, dimensions).buffer_sizes)
    return {
        "inputs": {port.name: signature.describe(port) for port in program.inputs},
        "outputs": {port.name: signature.describe(port) for port in program.outputs},
        "steps": [
            {key: getattr(s, key) for key in ("op", "dtype", "config", "nodes")}
            for s in program.steps
        ],
        "dimensions": dimensions,
        "memory": memory,
        "features": sorted(
            {name for step in program.steps_and_variants() for name in step.needs.features}
        ),
        "metadata": program.metadata,
    }
