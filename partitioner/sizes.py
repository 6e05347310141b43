"""PyTorch's symbolic sizes as the file's formulas."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch

from vkdelegate.partitioner.torch_private import symbolic
from vkdelegate.runtime.graph.index import MAX_ELEMENTS
from vkdelegate.runtime.schema import Formula, SizeRecord, SymbolRecord

_OPERATIONS: dict[str, Any] = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Min": "min",
    "Max": "max",
}


class NotASizeError(Exception):
    """The expression depends on data, or on floating-point arithmetic."""


def _difference(left: SizeRecord, right: SizeRecord) -> Formula:
    return Formula("+", left, Formula("*", -1, right))


class Sizes:
    """Knows the symbols that a call's inputs determine."""

    def __init__(self, inputs: list[Any], ranges: Mapping[Any, Any]) -> None:
        self.symbols: dict[str, SymbolRecord] = {}
        sizes = [size for value in inputs for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
        for size in sizes:
            if isinstance(size, torch.SymInt):
                for symbol in sorted(symbolic(size).free_symbols, key=str):
                    limits = ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
                    # Tracing assumes that a dynamic size is at least 2, yet PyTorch accepts 1.
                    low = min(1, max(0, int(max(limits.lower, 0)))) if limits.lower <= 2 else int(limits.lower)
                    high = int(min(limits.upper, MAX_ELEMENTS))
                    example = sympy.solve(symbolic(size) - (size.node.hint or 64), symbol)
                    hint = int(example[0]) if example and example[0].is_Integer else 64
                    self.symbols.setdefault(str(symbol), SymbolRecord(low, high, max(low, min(hint, high))))

    def encode(self, size: int | torch.SymInt) -> SizeRecord:
        return size if isinstance(size, int) else self.formula(symbolic(size))

    def formula(self, expression: Any) -> SizeRecord:
        name, args = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and str(expression) in self.symbols:
            return str(expression)
        if name in _OPERATIONS:
            return functools.reduce(functools.partial(Formula, _OPERATIONS[name]), map(self.formula, args))
        if name in ("Pow", "PowByNatural") and args[1].is_Integer and args[1] > 0:
            return functools.reduce(functools.partial(Formula, "*"), [self.formula(args[0])] * int(args[1]))
        if name in ("FloorToInt", "CeilToInt", "TruncToInt"):
            top, bottom = self._fraction(args[0])
            return Formula("//", Formula("+", top, Formula("+", bottom, -1)) if name == "CeilToInt" else top, bottom)
        raise NotASizeError

    def _fraction(self, expression: Any) -> tuple[SizeRecord, SizeRecord]:
        """A float that is exactly a quotient of sizes, as upsampling by 2 or 0.5 makes."""
        name, args = type(expression).__name__, expression.args
        if name == "ToFloat":
            return self.formula(args[0]), 1
        if name == "IntTrueDiv":
            return self.formula(args[0]), self.formula(args[1])
        if expression.is_Float and expression > 0 and (ratio := float(expression).as_integer_ratio())[1] <= 1024:
            return ratio
        if name == "Mul":
            tops, bottoms = zip(*map(self._fraction, args), strict=True)
            multiply = functools.partial(Formula, "*")
            return functools.reduce(multiply, tops), functools.reduce(multiply, bottoms)
        raise NotASizeError

    def violations(self, guards: Iterable[torch.SymBool]) -> Iterator[SizeRecord]:
        for guard in guards:
            condition = symbolic(guard)
            # Tracing guards against a size of 1 only because it would have broadcast.
            if not (type(condition).__name__ == "Unequality" and 1 in condition.args):
                with contextlib.suppress(NotASizeError):
                    yield self.violation(condition)

    def violation(self, condition: Any) -> SizeRecord:
        """A size that is zero exactly when `condition` holds."""
        name, args = type(condition).__name__, condition.args
        if name in ("BooleanTrue", "BooleanFalse"):
            return int(not condition)
        if name in ("And", "Or"):
            return functools.reduce(
                functools.partial(Formula, "max" if name == "And" else "min"), map(self.violation, args)
            )
        if not condition.is_Relational:
            raise NotASizeError
        left, right = map(self.formula, args)
        over, under = _difference(left, right), _difference(right, left)
        excess = {
            "==": Formula("max", over, under),
            "!=": _difference(1, Formula("max", over, under)),
            "<=": over,
            "<": Formula("+", over, 1),
            ">=": under,
            ">": Formula("+", under, 1),
        }
        return Formula("max", excess[condition.rel_op], 0)
