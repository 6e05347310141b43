"""Checks a call's inputs against what was exported, and finds the values of the size symbols."""

import functools
from collections.abc import Mapping, Sequence

from vkdelegate.runtime.graph.index import Size, Symbol, evaluate, leaves
from vkdelegate.runtime.schema import ProgramRecord, Ref, SizeArgument, decode_size
from vkdelegate.shaders.errors import InputError

# What a call passes for one input: a tensor's dtype and shape, or "int" and a dynamic integer, or nothing.
Given = tuple[str, tuple[int, ...]] | None


class Signature:
    def __init__(self, record: ProgramRecord, symbols: Mapping[str, Size]) -> None:
        self._record = record
        self._conditions = [decode_size(condition, symbols) for condition in record.conditions]
        self._wanted: list[tuple[str | None, list[Size]] | None] = []
        for argument in record.inputs:
            if isinstance(argument, Ref):
                value = record.values[argument.id]
                self._wanted.append((value.dtype, [decode_size(size, symbols) for size in value.shape or ()]))
            else:
                self._wanted.append(
                    ("int", [decode_size(argument.size, symbols)]) if isinstance(argument, SizeArgument) else None
                )
        self.bind = functools.lru_cache(maxsize=1024)(self._bind)

    def _bind(self, inputs: Sequence[Given]) -> dict[str, int]:
        sizes: list[tuple[str, Size, int]] = []
        for name, wanted, given in zip(self._record.input_names, self._wanted, inputs, strict=True):
            if wanted is None or given is None:
                continue
            (dtype, shape), (given_dtype, given_shape) = wanted, given
            if dtype != given_dtype:
                raise InputError(f"Input {name} must be {dtype}, but it is {given_dtype}.")
            problem = f"Input {name} must have the shape ({', '.join(map(str, shape))}), but it has {given_shape}"
            if len(shape) != len(given_shape):
                raise InputError(f"{problem}.")
            sizes += [(problem, size, actual) for size, actual in zip(shape, given_shape, strict=True)]

        bound: dict[str, int] = {}
        # Plain symbols go first. What is left of a derived dimension is then linear in one unknown.
        for problem, size, actual in sorted(sizes, key=lambda entry: len(str(entry[1]))):
            unknown = [leaf for leaf in leaves(size) if isinstance(leaf, Symbol) and leaf.name not in bound]
            if len(unknown) == 1:
                name = unknown[0].name
                base, next_up = (evaluate(size, bound | {name: trial}) for trial in (0, 1))
                bound[name], limits = (actual - base) // (next_up - base or 1), self._record.symbols[name]
                if not limits.low <= bound[name] <= limits.high:
                    raise InputError(f"{problem}: {name} was exported for {limits.low} to {limits.high}.")
        for problem, size, actual in sizes:
            if evaluate(size, bound) != actual:
                raise InputError(
                    problem + ("." if isinstance(size, int) else f", and {size} is {evaluate(size, bound)} here.")
                )
        for condition in self._conditions:
            if evaluate(condition, bound) != 0:
                raise InputError(f"The input sizes {bound} break a constraint of the export: {condition} must be 0.")
        return {name: bound.get(name, limits.hint) for name, limits in self._record.symbols.items()}
