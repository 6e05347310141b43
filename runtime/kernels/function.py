"""Writes fused expressions as the body of one Slang function.

A function handles `width` neighbouring elements, told apart by the coordinate `lane`. What does not depend on the
lane is computed once. Where neighbouring lanes touch neighbouring memory, one wide access serves them all.
"""

import math
import struct
from dataclasses import dataclass
from typing import Protocol

from vkdelegate.runtime.graph.dtypes import FLOATS, item_bytes
from vkdelegate.runtime.graph.expr import TRUE, Expr, Lookup, SlangFunction, walk
from vkdelegate.runtime.graph.index import (
    Atom,
    Index,
    Operation,
    Size,
    Symbol,
    Variable,
    at_most,
    coordinate,
    leaves,
    limits,
    terms,
)
from vkdelegate.runtime.kernels.storage import Storage

_NARROW = ("float16", "bfloat16", "int16", "int8", "uint8")
_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negate": "-{}",
    "less": "{} < {}",
    "lessEqual": "{} <= {}",
    "equal": "{} == {}",
    "bitAnd": "{} & {}",
    "bitOr": "{} | {}",
    "bitXor": "{} ^ {}",
    "bitNot": "~{}",
    "shiftLeft": "{} << {}",
    "shiftRight": "{} >> {}",
    "select": "select({}, {}, {})",
}
_BOOL_OPERATORS = _OPERATORS | {
    "add": "or({}, {})",
    "multiply": "and({}, {})",
    "less": "and(!{}, {})",
    "lessEqual": "or(!{}, {})",
    "bitAnd": "and({}, {})",
    "bitOr": "or({}, {})",
    "bitXor": "{} != {}",
    "bitNot": "!{}",
}
_WIDEST_ACCESS_BYTES = 64


def slang_type(dtype: str) -> str:
    return "float" if dtype in FLOATS else {"int64": "int64_t", "bool": "bool"}.get(dtype, "int")


def literal(value: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtype == "int64":
        return f"int64_t({int(value) % 2**64:#x}ull)"
    if dtype not in FLOATS:
        return "int(0x80000000u)" if value == -(2**31) else f"({value})" if value < 0 else str(value)
    if math.isfinite(value) and 1e-30 < abs(value) < 1e30:
        return f"({float(value)!r}f)"
    # As bits, also for zero: Slang folds a product with a literal zero even when the other factor is NaN.
    return f"asfloat({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"


def apply(function: str, dtype: str, *operands: str) -> str:
    """Slang text for a function of scalar.slang or an operator, on operands of `dtype`."""
    template = (_BOOL_OPERATORS if dtype == "bool" else _OPERATORS).get(function)
    return template.format(*operands) if template else f"{function}({', '.join(operands)})"


def _cast(text: str, source: str, target: str) -> str:
    if target == "bool":
        return f"!({text} == {literal(0, source)})"
    converted = text if slang_type(source) == slang_type(target) else f"{slang_type(target)}({text})"
    return f"narrow_{target}({converted})" if target in _NARROW else converted


class Bindings(Protocol):
    """What a function needs from the kernel around it."""

    def pointer(self, storage: Storage, *, writes: bool = False) -> str: ...
    def symbol(self, symbol: Symbol) -> str: ...
    def report(self, message: str) -> str: ...
    def define(self, text: str) -> None: ...
    def must_not_overflow(self, index: Size) -> None: ...


@dataclass(frozen=True)
class Text:
    code: str
    per_lane: bool = False

    def __str__(self) -> str:
        return self.code


class Function:
    def __init__(self, bindings: Bindings, width: int = 1) -> None:
        self._bindings, self._width = bindings, width
        self.lane = coordinate("lane", width)
        self._lane = Variable("lane", width)
        self._once: list[str] = []
        self._each: list[str] = []
        self._after: list[str] = []
        self._named: dict[str, Text] = {}
        self._values: dict[tuple[Expr, Expr], Text] = {}
        self._temporaries = 0

    def before(self, statement: str) -> None:
        self._once.append(statement)

    def each(self, statement: str) -> None:
        self._each.append(statement)

    def after(self, statement: str) -> None:
        self._after.append(statement)

    def body(self) -> list[str]:
        loop = [f"[ForceUnroll] for (int lane = 0; lane < {self._width}; lane++) {{", *indent(self._each), "}"]
        return self._once + (loop if self._each else []) + self._after

    def _declare(self, kind: str, code: str, per_lane: bool) -> Text:
        self._temporaries += 1
        name = Text(f"t{self._temporaries}", per_lane)
        (self._each if per_lane else self._once).append(f"{kind} {name} = {code};")
        return name

    def _let(self, kind: str, code: str, *parts: Text) -> Text:
        if code not in self._named:
            self._named[code] = self._declare(kind, code, any(part.per_lane for part in parts))
        return self._named[code]

    def index(self, value: Size, mask: Expr = TRUE) -> Text:
        products, parts = [], []
        for atoms, factor in sorted(terms(value).items()):
            factors = [self._atom(atom, mask) for atom in atoms]
            parts += factors
            scale = [] if factor == 1 and atoms else [literal((factor + 2**31) % 2**32 - 2**31, "int32")]
            products.append(" * ".join([*map(str, factors), *scale]))
        code = " + ".join(products) or "0"
        return Text(f"({code})" if " " in code else code, any(part.per_lane for part in parts))

    def _atom(self, atom: Atom, mask: Expr) -> Text:
        if isinstance(atom, Symbol):
            return Text(self._bindings.symbol(atom))
        if isinstance(atom, Variable):
            return Text(atom.name, atom == self._lane)
        if isinstance(atom, Lookup):
            return self.value(atom.checked, mask)
        assert isinstance(atom, Operation)
        # Sums and products may wrap on the way to an offset that fits. Quotients and comparisons may not.
        self._bindings.must_not_overflow(atom.left)
        self._bindings.must_not_overflow(atom.right)
        left, right = self.index(atom.left, mask), self.index(atom.right, mask)
        if atom.name != "//":
            return self._let("int", f"{atom.name}({left}, {right})", left, right)
        if at_most(0, atom.left) and at_most(1, atom.right):
            return self._let("int", f"int(uint({left}) / uint({right}))", left, right)
        return self._let("int", f"floorDivide({left}, {right})", left, right)

    def value(self, node: Expr, mask: Expr = TRUE) -> Text:
        """`node`, touching memory only where `mask` holds."""
        if (node, mask) not in self._values:
            self._values[node, mask] = self._write(node, mask)
        return self._values[node, mask]

    def _write(self, node: Expr, mask: Expr) -> Text:
        kind = slang_type(node.dtype)
        if node.kind == "constant":
            return Text(literal(node.detail, node.dtype))
        if node.kind == "slot":
            return Text(node.detail, "lane" in node.detail)
        if node.kind == "index":
            self._bindings.must_not_overflow(node.indices[0])
            return self.index(node.indices[0], mask)
        if node.kind == "inside":
            margin = node.indices[0]
            # x >= 0 exactly when x // n >= 0, which is often the same for every lane.
            if self._lane in leaves(margin) and self._lane not in leaves(coarse := margin // self._width):
                margin = coarse
            self._bindings.must_not_overflow(margin)
            text = self.index(margin, mask)
            return self._let(kind, f"{text} >= 0", text)
        if node.kind == "load":
            return self._load(node.detail, node.indices[0], mask)
        if node.kind == "guard":
            condition, chosen, otherwise = node.args
            if chosen.kind == "load" and _is_zero(otherwise):
                return self.value(chosen, mask & condition)
            parts = (
                self.value(condition, mask),
                self.value(chosen, mask & condition),
                self.value(otherwise, mask & ~condition),
            )
            return self._let(kind, apply("select", node.dtype, *map(str, parts)), *parts)
        args = [self.value(arg, mask) for arg in node.args]
        if node.kind == "cast":
            return self._let(kind, _cast(args[0].code, node.args[0].dtype, node.dtype), *args)
        if node.kind == "checked":
            size, wanted = self.index(node.indices[0], mask), self._condition(mask)
            valid = self._let("bool", f"and({args[0]} >= 0, {args[0]} < {size})", *args)
            report = f"if ({wanted} && !{valid}) {self._bindings.report(node.detail)};"
            (self._each if valid.per_lane or wanted.per_lane else self._once).append(report)
            return self._let(kind, f"select({valid}, int({args[0]}), 0)", valid)
        function = node.detail
        if isinstance(function, SlangFunction):
            self._bindings.define(function.source)
            function = function.name
        has_zero = any(arg.kind == "constant" and arg.detail == 0 for arg in node.args)
        if function == "multiply" and has_zero and node.dtype in FLOATS:
            function = "multiplyByZero"
        code = apply(function, node.args[-1].dtype, *map(str, args))
        return self._let(
            kind, f"narrow_{node.dtype}({code})" if node.dtype in _NARROW and function != "select" else code, *args
        )

    def _condition(self, mask: Expr) -> Text:
        # A mask is `outer & condition`, and the condition may itself read memory that the outer mask protects.
        if mask.kind == "call" and mask.detail == "bitAnd" and any(node.kind == "load" for node in walk(mask.args[1])):
            outer, inner = self._condition(mask.args[0]), self.value(mask.args[1], mask.args[0])
            return self._let("bool", apply("bitAnd", "bool", outer.code, inner.code), outer, inner)
        return self.value(mask)

    def _span(self, offset: Size, dtype: str, mask: Expr) -> tuple[Size, Size, int]:
        """`chunk, position, count`: the element is at `position` in the aligned run `chunk` of `count` elements."""
        position: Size = 0
        for atoms, factor in terms(offset).items():
            if atoms and all(atom.leaves == {self._lane} for atom in atoms):
                position = position + Index({atoms: factor})
        low, high = limits(position)
        count = 1 << high.bit_length()
        chunk = (offset - position) // count
        if low >= 0 and count * item_bytes(dtype) <= _WIDEST_ACCESS_BYTES and count <= 2 * self._width:
            position = offset - chunk * count
            fits = leaves(position) <= {self._lane} and at_most(position, count - 1)
            if fits and not self.index(chunk, mask).per_lane and not self._condition(mask).per_lane:
                return chunk, position, count
        return offset, 0, 1

    def _words(self, storage: Storage, chunk: Size, words: int, mask: Expr, *, is_prefetch: bool = False) -> Text:
        at, wanted, load = (
            self.index(chunk, mask),
            self._condition(mask),
            f"loadWords<{words}>({self._bindings.pointer(storage)}",
        )
        if mask is TRUE:
            code = f"{load}, {at})"
        elif is_prefetch:  # masking the result would wait for it
            code = f"{wanted} ? {load}, {at}) : zeroWords<{words}>()"
        else:  # with no branch, neighbouring loads can be in flight together
            code = f"keptIf({wanted}, {load}, select({wanted}, {at}, 0)))"
        return self._let(f"Words<{words}>", code, at, wanted)

    def _load(self, storage: Storage, offset: Size, mask: Expr) -> Text:
        size = item_bytes(storage.dtype)
        chunk, position, count = self._span(offset, storage.dtype, mask)
        if count * size < 4:
            runs = 4 // (count * size)
            chunk, position = chunk // runs, position + chunk % runs * count
        words = self._words(storage, chunk, max(1, count * size // 4), mask)
        at = self.index(position, mask)
        if size == 8:
            code = f"decode_int64({words}.at[2 * {at}], {words}.at[2 * {at} + 1])"
        else:
            code = f"decode_{storage.dtype}(field<{8 * size}>({words}, {at}))"
        return self._let(slang_type(storage.dtype), code, words, at)

    def _pack(self, value: Text, dtype: str, count: int) -> Text:
        """Words that hold `value` for all lanes, or for one lane if `count` is 1."""
        size = item_bytes(dtype)
        words = count * size // 4
        packed = self._declare(f"Words<{words}>", f"zeroWords<{words}>()", per_lane=count == 1)
        at = "0" if count == 1 else "lane"
        if size == 8:
            self.each(f"{packed}.at[2 * {at}] = uint({value}); {packed}.at[2 * {at} + 1] = uint({value} >> 32);")
        else:
            self.each(f"setField<{8 * size}>({packed}, {at}, encode_{dtype}({value}));")
        return packed

    def chunk(self, node: Expr, dtype: str) -> str:
        """All lanes of `node` as the `uint4` that holds them in `dtype`."""
        inner, mask = node, TRUE
        while (inner.kind == "cast" and inner.dtype == "float32") or (
            inner.kind == "guard" and _is_zero(inner.args[2])
        ):
            inner, mask = (inner.args[0], mask) if inner.kind == "cast" else (inner.args[1], mask & inner.args[0])
        if inner.kind == "load" and inner.detail.dtype == dtype:
            chunk, position, count = self._span(inner.indices[0], dtype, mask)
            if position == self.lane and count == self._width:  # the bytes need no unpacking
                return f"asQuad({self._words(inner.detail, chunk, 4, mask, is_prefetch=True)})"
        return f"asQuad({self._pack(self.value(node), dtype, self._width)})"

    def store(self, storage: Storage, offset: Size, node: Expr, mask: Expr) -> None:
        size, pointer = item_bytes(storage.dtype), self._bindings.pointer(storage, writes=True)
        value, wanted = self.value(node, mask), self._condition(mask)
        chunk, position, count = self._span(offset, storage.dtype, mask)
        if count > 1 and position == self.lane and count * size >= 4:
            packed = self._pack(value, storage.dtype, count)
            self.after(f"if ({wanted}) storeWords({pointer}, {self.index(chunk, mask)}, {packed});")
        elif size >= 4:
            packed = self._pack(value, storage.dtype, 1)
            self.each(f"if ({wanted}) storeWords({pointer}, {self.index(offset, mask)}, {packed});")
        else:
            bits = f"encode_{storage.dtype}({value})"
            self.each(f"if ({wanted}) store{8 * size}({pointer}, {self.index(offset, mask)}, {bits});")


def _is_zero(node: Expr) -> bool:
    return node.kind == "constant" and node.detail == 0 and math.copysign(1, node.detail) > 0


def indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
