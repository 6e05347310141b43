"""`lower`: from an ExportedProgram to a Program."""

from collections.abc import Iterable

from torch.export import ExportedProgram

from vkdelegate.capture import capture
from vkdelegate.interpreter import find_operator
from vkdelegate.partitioner import Blocklist
from vkdelegate.passes import BUILT_IN, Model, PassManager
from vkdelegate.program import Program, refuse_unknown
from vkdelegate.serialize import serialize
from vkdelegate.shaders.errors import Error, UnsupportedError


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise Error(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def _names(passes: Iterable[str]) -> list[str]:
    return [passes] if isinstance(passes, str) else list(passes)


def prepare(
    exported: ExportedProgram,
    precision: str = "fp32",
    quantize: str | None = None,
    blocklist: Iterable[object] = (),
    passes_before: Iterable[str] = (),
    passes_after: Iterable[str] = (),
) -> tuple[Model, PassManager]:
    """The captured graph, and the passes that are to run on it."""
    if not isinstance(exported, ExportedProgram):
        raise Error(f"lower() takes the result of torch.export.export, not a {type(exported).__name__}.")
    _check_choice("precision", precision, ("fp32", "fp16"))
    _check_choice("quantize", quantize, (None, "int8", "int4"))
    quantizing = [f"quantize_{quantize}"] if quantize else []
    passes = PassManager([*_names(passes_before), *BUILT_IN, *quantizing, *_names(passes_after)])
    return capture(exported, Blocklist(blocklist), precision), passes


def lower(
    exported: ExportedProgram,
    *,
    precision: str = "fp32",
    quantize: str | None = None,
    blocklist: Iterable[object] = (),
    strict: bool = False,
    passes_before: Iterable[str] = (),
    passes_after: Iterable[str] = (),
    **unknown: object,
) -> Program:
    """Rewrite, partition and serialize `exported`, which is left unchanged. No device is opened.

    precision: "fp32", or "fp16" for half-precision weights and operands with float32 sums.
    quantize: "int8" or "int4" weights.
    blocklist: operators or module paths to keep on the CPU.
    strict: raise where a node would fall back to PyTorch.
    passes_before, passes_after: names of registered passes to run around the built-in ones.
    """
    refuse_unknown("lower", unknown, "precision, quantize, blocklist, strict, passes_before and passes_after")
    model, passes = prepare(exported, precision, quantize, blocklist, passes_before, passes_after)
    passes(model)
    program = Program(serialize(model))
    for fallback in program.report.fallbacks:
        find_operator(fallback.operator)  # refuse now what could never be loaded
    if strict and program.report.fallbacks:
        raise UnsupportedError(f"strict=True, and not everything can be delegated.\n{program.report}")
    return program
