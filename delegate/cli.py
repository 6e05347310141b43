"""The `vkdelegate` command. torch loads only in the commands that need it."""

import contextlib
import dataclasses
import json
import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console

import vkdelegate

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from vkdelegate.inputs import Call

Command = Callable[..., Any]
_EXISTING, _NEW = click.Path(exists=True, dir_okay=False, path_type=Path), click.Path(dir_okay=False, path_type=Path)
_model = click.argument("model", type=_EXISTING)
_inputs = click.argument("inputs", nargs=-1, type=_EXISTING)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
_device = click.option(
    "--device",
    type=lambda text: int(text) if text.isdecimal() else text,
    metavar="INDEX|NAME",
    help="The default is the best GPU.",
)


def _lowering(command: Command) -> Command:
    for option in (
        click.option("--strict", is_flag=True, help="Fail if any node would run in PyTorch."),
        click.option(
            "--block",
            "blocklist",
            multiple=True,
            metavar="OPERATOR|MODULE",
            help="Keep this on the CPU. It may repeat.",
        ),
        click.option("--quantize", type=click.Choice(["int8", "int4"])),
        click.option("--precision", type=click.Choice(["fp32", "fp16"]), help="The default is fp32."),
    ):
        command = option(command)
    return command


@contextlib.contextmanager
def _working(message: str) -> Iterator[None]:
    """Shows progress on a terminal, and nothing elsewhere."""
    with Console(stderr=True).status(message):
        yield


def _show(as_json: bool, data: Any, text: object) -> None:
    def plain(value: Any) -> Any:
        return (
            dataclasses.asdict(value)
            if dataclasses.is_dataclass(value) and not isinstance(value, type)
            else sorted(value)
        )

    # JSON has no infinity, so that and NaN become null.
    click.echo(
        json.dumps(json.loads(json.dumps(data, default=plain), parse_constant=lambda _: None), indent=1)
        if as_json
        else text
    )


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _exported(path: Path) -> "ExportedProgram":
    if path.suffix.lower() != ".pt2":
        raise vkdelegate.FileError(f"This command takes a .pt2 file from torch.export.save, not {path.name}.")
    with _working("Reading the exported program"):
        import torch

        logging.getLogger("torch.export").setLevel(logging.CRITICAL)  # it logs a traceback before it raises
        try:
            return torch.export.load(path)
        except Exception as error:  # it raises many kinds
            raise vkdelegate.FileError(f"PyTorch cannot read {path}: {str(error).partition(chr(10))[0]}") from error


def _program(path: Path, options: dict[str, Any]) -> "vkdelegate.Program":
    if path.suffix.lower() == ".pt2":
        exported = _exported(path)
        with _working("Lowering"):
            return vkdelegate.lower(exported, **_given(options))
    if _given(options):
        raise vkdelegate.Error(f"{path.name} is already lowered, so the options for lowering do not apply.")
    with _working("Reading the program"):
        return vkdelegate.load(path)


def _loaded(
    path: Path, files: Sequence[Path], device: int | str | None, options: dict[str, Any]
) -> tuple["vkdelegate.Module", "Call"]:
    program = _program(path, options)
    from vkdelegate.inputs import from_files, given_or_made_up

    call = from_files(program.saved.record, files) if files else given_or_made_up(program.saved.record, None, None)
    with _working("Building kernels and loading weights"):
        return program.module(device), call


@click.group()
@click.version_option(package_name="vkdelegate")
def cli() -> None:
    """Run torch.export programs on any Vulkan GPU. MODEL is a .pt2, .vkd or .pte file, and INPUTS are .npy, .npz or
    .safetensors files."""


@cli.command()
@_json
def devices(as_json: bool) -> None:
    """List the Vulkan devices."""
    from vkdelegate.runtime.device.adapter import adapters, choose_adapter

    default = choose_adapter(None)
    found = [
        {"index": each.index, "default": each is default, **dataclasses.asdict(each.capabilities)}
        for each in adapters()
    ]
    lines = [
        f"{each['index']}: {each['name']} ({each['kind']}{', default' * each['default']}), {each['driver']}, "
        f"{'with' if each['matrix_shape'] else 'no'} cooperative matrices"
        for each in found
    ]
    _show(as_json, found, "\n".join(lines))


@cli.command()
@_model
@click.option("-o", "--output", type=_NEW, help="The default is MODEL with the suffix .vkd.")
@_lowering
@_json
def lower(model: Path, output: Path | None, as_json: bool, **options: Any) -> None:
    """Lower a model and save it as .vkd."""
    program = _program(model, options)
    with _working("Saving"):
        program.save(output or model.with_suffix(".vkd"))
    _show(as_json, program.report, program.report)


@cli.command()
@_model
@click.option("--picture", type=_NEW, help="Draw the graph by partition, as SVG.")
@_lowering
@_json
def inspect(model: Path, picture: Path | None, as_json: bool, **options: Any) -> None:
    """Show the partitions, the fallbacks and the memory. No device is needed."""
    program = _program(model, options)
    from vkdelegate.inspection import inspect

    with _working("Planning"):
        inspection = inspect(program)
    if picture:
        from vkdelegate.picture import draw

        picture.write_text(draw(program.saved.record), encoding="utf-8")
    _show(as_json, inspection, inspection)


@cli.command()
@_model
@_inputs
@click.option("-o", "--output", type=_NEW, help="Save the results as .npz, .safetensors or, if there is one, .npy.")
@_device
@_lowering
@_json
def run(
    model: Path, inputs: Sequence[Path], output: Path | None, device: int | str | None, as_json: bool, **options: Any
) -> None:
    """Run a model on tensors from files."""
    if not inputs:
        raise click.UsageError("Give the files that hold the inputs.")
    module, (args, kwargs) = _loaded(model, inputs, device, options)
    from vkdelegate.inputs import named_results, save_results

    results = named_results(module(*args, **kwargs))
    if output:
        save_results(results, output)
    described = {
        name: {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
        | ({} if output else {"values": tensor.tolist()})
        for name, tensor in results.items()
    }
    lines = (
        f"{name}: {each['dtype']} {each['shape']}" + ("" if output else f"\n{results[name]}")
        for name, each in described.items()
    )
    _show(as_json, described, "\n".join(lines))


@cli.command()
@_model
@_inputs
@click.option(
    "--tolerance", type=float, help="As a share of an output's largest value. The default is 1e-4, and 1e-2 in fp16."
)
@_device
@_lowering
@_json
def verify(
    model: Path,
    inputs: Sequence[Path],
    tolerance: float | None,
    device: int | str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare a .pt2 model with eager PyTorch. If they differ, name the first node that does and exit with 1."""
    exported = _exported(model)
    from vkdelegate.inputs import from_files

    with _working("Comparing with eager"):
        args, kwargs = from_files(vkdelegate.lower(exported).saved.record, inputs) if inputs else (None, None)
        verdict = vkdelegate.verify(exported, args, kwargs, device=device, tolerance=tolerance, **_given(options))
    _show(as_json, {"ok": verdict.ok, **dataclasses.asdict(verdict)}, verdict)
    sys.exit(not verdict.ok)


@cli.command()
@_model
@_inputs
@click.option("--seconds", type=click.FloatRange(0), default=1.0, show_default=True)
@_device
@_lowering
@_json
def bench(
    model: Path, inputs: Sequence[Path], seconds: float, device: int | str | None, as_json: bool, **options: Any
) -> None:
    """Time a call, from CPU input to CPU output."""
    module, (args, kwargs) = _loaded(model, inputs, device, options)
    with _working("Timing"):
        times, deadline = list[float](), time.perf_counter() + seconds
        while len(times) < 4 or time.perf_counter() < deadline:
            start = time.perf_counter()
            module(*args, **kwargs)
            times.append((time.perf_counter() - start) * 1e3)
    warm, stats = times[len(times) // 4 :], module.stats
    figures = {
        "device": module.device_name,
        "median_ms": statistics.median(warm),
        "min_ms": min(warm),
        "calls": len(warm),
    }
    text = "{median_ms:.3f} ms a call (median of {calls}; best {min_ms:.3f}) on {device}\n".format_map(figures)
    text += (
        f"{stats.dispatches} dispatches, {stats.barriers} barriers, "
        f"{stats.submits} submits, {stats.device_bytes / 1e6:,.1f} MB on the device"
    )
    _show(as_json, figures | dataclasses.asdict(stats), text)


@cli.command()
@_model
@_inputs
@click.option("--trace", type=_NEW, help="Save a trace that opens in Perfetto.")
@_device
@_lowering
@_json
def profile(
    model: Path, inputs: Sequence[Path], trace: Path | None, device: int | str | None, as_json: bool, **options: Any
) -> None:
    """Show device time by kernel and by module."""
    module, call = _loaded(model, inputs, device, options)
    with _working("Timing"):
        measured = vkdelegate.profile(module, *call)
    if trace:
        measured.save_trace(trace)
    _show(as_json, measured, f"{measured.table('kernel')}\n\n{measured.table('module')}")


@cli.command()
@_model
@_inputs
@click.option("--tries", type=click.IntRange(1), default=16, show_default=True, help="Tiles to time for each shape.")
@_device
@_lowering
@_json
def tune(
    model: Path, inputs: Sequence[Path], tries: int, device: int | str | None, as_json: bool, **options: Any
) -> None:
    """Time candidate kernels for a model's shapes, and cache the winners for this device and driver."""
    module, call = _loaded(model, inputs, device, options)
    with _working("Building and timing candidate kernels"):
        results = vkdelegate.tune(module, *call, tries=tries)
    lines = [
        f"{each.estimated_best_seconds * 1e6:9.1f} -> {each.seconds * 1e6:9.1f} us  [{each.tile}]  {each.problem}"
        for each in results
    ]
    _show(as_json, results, "\n".join(lines) or "The model has nothing to tune.")


def main() -> None:
    try:
        cli()
    except (vkdelegate.Error, OSError) as error:
        sys.exit(f"Error: {error}")
