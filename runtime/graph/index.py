"""Integer algebra for sizes and for element indices: polynomials over atoms, with ranges.

A remainder is always written `x - d * (x // d)`. Splitting an index and flattening it again then cancels by plain
arithmetic, which is why views cost nothing.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

# Kernels index with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1
# Equal layers ask the same questions.
_REMEMBERED = 4096
# Far beyond any model's sizes. A crafted formula could otherwise grow exponentially.
_MAX_TERMS, _MAX_DEGREE, _MAX_KEY_LENGTH = 512, 64, 1 << 16


class Atom:
    """An integer that polynomials cannot take apart. Atoms with equal keys are equal."""

    def __init__(self, key: str, low: Size, high: Size, operands: Iterable[Size] | None = None) -> None:
        if len(key) > _MAX_KEY_LENGTH:
            raise OverflowError("an index expression is too deep")
        self.key = key
        self.low, self.high = low, high  # inclusive, and in size symbols only
        self.leaves: frozenset[Atom] = (
            frozenset([self]) if operands is None else frozenset().union(*map(leaves, operands))
        )
        self.is_size = all(isinstance(leaf, Symbol) for leaf in self.leaves)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __str__(self) -> str:
        return self.key

    @property
    def index(self) -> Index:
        return Index({(self,): 1})


class Symbol(Atom):
    """A size that is known only when the program is called."""

    def __init__(self, name: str, low: int, high: int, hint: int) -> None:
        super().__init__(f"{name}[{low}:{high}]", low, high)
        self.name, self.hint = name, hint

    def __str__(self) -> str:
        return self.name


class Variable(Atom):
    """A coordinate that runs from 0 to `extent - 1`."""

    def __init__(self, name: str, extent: Size) -> None:
        super().__init__(f"{name}<{extent!r}>", 0, extent - 1)
        self.name, self.extent = name, extent


class Operation(Atom):
    """Floor division (`//`), `min` or `max`."""

    def __init__(self, name: str, left: Size, right: Size, low: Size, high: Size) -> None:
        super().__init__(f"{name}({left!r},{right!r})", low, high, (left, right))
        self.name, self.left, self.right = name, left, right

    def __str__(self) -> str:
        return f"({self.left})//({self.right})" if self.name == "//" else f"{self.name}({self.left}, {self.right})"


Monomial: TypeAlias = tuple[Atom, ...]


class Index:
    """A polynomial that is not a plain integer. `==` compares form, and `<` is undefined: see `at_most`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.terms == other.terms

    def _text(self, show: Callable[[Atom], str]) -> str:
        return " + ".join(
            "*".join([str(factor)] * (factor != 1 or not atoms) + [show(atom) for atom in atoms])
            for atoms, factor in sorted(self.terms.items(), key=lambda term: (not term[0], term[0]))
        )

    def __repr__(self) -> str:
        return self._text(lambda atom: atom.key)

    def __str__(self) -> str:
        return self._text(str)

    def __add__(self, other: Size) -> Size:
        total = dict(self.terms)
        for atoms, factor in terms(other).items():
            total[atoms] = total.get(atoms, 0) + factor
        return _polynomial(total)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else _polynomial({atoms: factor * other for atoms, factor in self.terms.items()})
        total: dict[Monomial, int] = {}
        for atoms, factor in self.terms.items():
            for other_atoms, other_factor in other.terms.items():
                merged = tuple(sorted(atoms + other_atoms))
                total[merged] = total.get(merged, 0) + factor * other_factor
        return _polynomial(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


Size: TypeAlias = int | Index
Shape: TypeAlias = tuple[Size, ...]


def terms(value: Size) -> Mapping[Monomial, int]:
    return value.terms if isinstance(value, Index) else {(): operator.index(value)} if value else {}


def _polynomial(parts: Mapping[Monomial, int]) -> Size:
    kept = {atoms: factor for atoms, factor in parts.items() if factor}
    if len(kept) > _MAX_TERMS or max(map(len, kept), default=0) > _MAX_DEGREE:
        raise OverflowError("an index expression is too long")
    return Index(kept) if any(kept) else kept.get((), 0)


def leaves(value: Size) -> frozenset[Atom]:
    """The symbols, variables and looked-up indices that `value` depends on."""
    return frozenset().union(*(atom.leaves for atoms in terms(value) for atom in atoms))


def product(values: Iterable[Size]) -> Size:
    total: Size = 1
    for value in values:
        total = total * value
    return total


def _find_remainder(value: Size) -> tuple[Size, Size, Size] | None:
    """Write `value` as `rest + factor * (x % divisor)`, if it holds such a remainder."""
    parts = terms(value)
    quotients = [
        (atom, atoms) for atoms in parts for atom in atoms if isinstance(atom, Operation) and atom.name == "//"
    ]
    for atom, atoms in quotients:
        multiple = _polynomial({tuple(other for other in atoms if other is not atom): -parts[atoms]})
        factor, left_over = _split(multiple, atom.right)
        if isinstance(factor, int) and factor and left_over == 0:
            held = terms(atom.left * factor)
            if all(parts.get(monomial) == count for monomial, count in held.items() if monomial):
                return value - factor * (atom.left - atom.right * atom.index), factor, atom.right
    return None


def bounds(value: Size) -> tuple[Size, Size]:
    """The least and the greatest value over all coordinates, in size symbols."""
    if isinstance(value, int) or all(atom.is_size for atoms in value.terms for atom in atoms):
        return value, value
    if remainder := _find_remainder(value):
        rest, factor, divisor = remainder
        low, high = bounds(rest)
        reach = factor * (divisor - 1)
        return (low, high + reach) if at_most(0, factor) else (low + reach, high)
    low = high = 0
    for atoms, factor in value.terms.items():
        ends = [(atom.index, atom.index) if atom.is_size else (atom.low, atom.high) for atom in atoms]
        if len(atoms) > 1 and sum(not at_most(0, end[0]) for end in ends) and any(not a.is_size for a in atoms):
            return -MAX_ELEMENTS, MAX_ELEMENTS
        least, most = product(end[0] for end in ends) * factor, product(end[1] for end in ends) * factor
        low, high = (low + least, high + most) if factor > 0 else (low + most, high + least)
    return low, high


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def limits(value: Size) -> tuple[int, int]:
    """The least and the greatest value over all coordinates and all allowed sizes."""
    if isinstance(value, int):
        return value, value
    low, high = bounds(value)
    return _size_limits(low)[0], _size_limits(high)[1]


def _size_limits(size: Size) -> tuple[int, int]:
    low = high = 0
    if remainder := _find_remainder(size):
        size, factor, divisor = remainder
        low, high = sorted((0, limits(factor)[0] * (limits(divisor)[1] - 1)))
        rest = _size_limits(size)
        return low + rest[0], high + rest[1]
    for atoms, count in terms(size).items():
        ends = [count, count]
        for atom in atoms:
            corners = [end * edge for end in ends for edge in (limits(atom.low)[0], limits(atom.high)[1])]
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[1]
    return low, high


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` is proved to hold everywhere."""
    return limits(right - left)[0] >= 0


def _split(value: Size, divisor: Size) -> tuple[Size, Size]:
    """`quotient, rest` with `value == quotient * divisor + rest`, taking the terms that `divisor` divides."""
    divisor_terms = terms(divisor)
    lead = max(divisor_terms, key=lambda atoms: (len(atoms), atoms))
    parts, quotient = terms(value), {}
    for atoms, factor in parts.items():
        if not atoms and not lead:
            quotient[atoms] = factor // divisor_terms[lead]
        elif factor % divisor_terms[lead] == 0 and all(atoms.count(atom) >= lead.count(atom) for atom in lead):
            others = list(atoms)
            for atom in lead:
                others.remove(atom)
            quotient[tuple(others)] = factor // divisor_terms[lead]
    whole = _polynomial(quotient)
    return whole, value - whole * divisor


def _quotient_count(value: Size) -> int:
    return sum(isinstance(atom, Operation) for atoms in terms(value) for atom in atoms)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def _floor_divide(value: Size, divisor: Size) -> Size:
    if divisor == 1:
        return value
    if divisor == 0:  # only an empty tensor divides by zero, and nothing reads it
        return 0
    if isinstance(value, int) and isinstance(divisor, int):
        return value // divisor
    if isinstance(divisor, int) and divisor < 0:
        return -value // -divisor
    whole, rest = _split(value, divisor)
    low, high = bounds(rest)
    if isinstance(divisor, int):
        least, most = limits(rest)
        if least // divisor == most // divisor:
            return whole + least // divisor
    elif at_most(0, low) and at_most(high, divisor - 1):
        return whole

    # (g*q + r) // (g*e) == (q + r // g) // e, which pays when r // g is a constant or cancels.
    for factor in _common_factors(rest, divisor):
        coarse, fine = _split(rest, factor)
        reduced = coarse + fine // factor
        if _quotient_count(reduced) <= _quotient_count(coarse):
            return whole + reduced // (divisor // factor)

    # (x // a + q) // b == (x + a*q) // (a*b), kept in one form so that equal quotients cancel.
    if isinstance(rest, Index) and len([atoms for atoms in rest.terms if atoms]) == 1:
        (inner, *others), multiple = next(term for term in rest.terms.items() if term[0])
        if isinstance(inner, Operation) and inner.name == "//" and multiple == 1 and not others:
            return whole + (inner.left + inner.right * (rest - inner.index)) // (inner.right * divisor)

    if all(leaf.is_size for leaf in leaves(rest)):
        least, most = limits(rest)
        corners = [end // max(1, edge) for end in (least, most) for edge in limits(divisor)]
        return whole + Operation("//", rest, divisor, min(corners), max(corners)).index
    # `(high + 1) // divisor - 1` is the same as `high // divisor` for a multiple, and stays a plain polynomial.
    count, left_over = _split(high + 1, divisor)
    top = count - 1 if left_over == 0 else high // divisor
    return whole + Operation("//", rest, divisor, low // divisor, top).index


def _common_factors(value: Size, divisor: Size) -> list[Size]:
    """Proper factors of a one-term divisor that also divide some term of `value`, largest first."""
    if len(terms(divisor)) > 1:
        return []
    ((divisor_atoms, divisor_count),) = terms(divisor).items()
    shared = {
        (tuple(atom for atom in dict.fromkeys(atoms) if atom in divisor_atoms), math.gcd(count, divisor_count))
        for atoms, count in terms(value).items()
        if atoms
    }
    ordered = sorted(shared, key=lambda term: (len(term[0]), term[1], term[0]), reverse=True)
    return [factor for atoms, count in ordered if (factor := _polynomial({atoms: count})) not in (1, divisor)]


def _extreme(name: str, left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left if name == "min" else right
    if at_most(right, left):
        return right if name == "min" else left
    left, right = sorted((left, right), key=repr)
    if all(leaf.is_size for leaf in leaves(left) | leaves(right)):
        pick = min if name == "min" else max
        low, high = (pick(ends) for ends in zip(limits(left), limits(right), strict=True))
        return Operation(name, left, right, low, high).index
    (left_low, left_high), (right_low, right_high) = bounds(left), bounds(right)
    ends = [_extreme(name, left_low, right_low), _extreme(name, left_high, right_high)]
    # Either operand bounds the near end. The one that is a size proves a clamped index to be in range.
    near = 1 if name == "min" else 0
    for operand in (left, right):
        if not isinstance(ends[near], int) and all(leaf.is_size for leaf in leaves(operand)):
            ends[near] = operand
    return Operation(name, left, right, *ends).index


def minimum(left: Size, right: Size) -> Size:
    return _extreme("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _extreme("max", left, right)


def clamp(value: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(value, low), high)


def ceil_divide(value: Size, divisor: Size) -> Size:
    return (value + divisor - 1) // divisor


def forget() -> None:
    """Drop the remembered answers. Through looked-up indices they would keep a finished graph and its weights alive."""
    limits.cache_clear()
    _floor_divide.cache_clear()


OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {"//": _floor_divide, "min": minimum, "max": maximum}


def substitute(value: Size, replace: Callable[[Atom], Size]) -> Size:
    """`value` with `replace(leaf)` in place of each leaf."""
    if isinstance(value, int):
        return value
    total: Size = 0
    for atoms, factor in value.terms.items():
        term: Size = factor
        for atom in atoms:
            if isinstance(atom, Operation):
                term = term * OPERATIONS[atom.name](substitute(atom.left, replace), substitute(atom.right, replace))
            else:
                term = term * replace(atom)
        total = total + term
    return total


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    """The value at these sizes. A symbol that is left out has its example value, and a coordinate is 0."""
    result = substitute(size, lambda leaf: symbols.get(leaf.name, leaf.hint) if isinstance(leaf, Symbol) else 0)
    assert isinstance(result, int)
    return result


def typical(size: Size) -> int:
    """The value for the example inputs. It may guide speed, never a result."""
    return evaluate(size, {})


def coordinate(name: str, extent: Size) -> Size:
    return 0 if extent in (0, 1) else Variable(name, extent).index


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of `index`."""
    position: Size = 0
    for part, size in zip(index, shape, strict=True):
        position = position * size + part
    return position


def unflatten(position: Size, shape: Sequence[Size]) -> Shape:
    """The index at a row-major position, which must be in range."""
    index: list[Size] = []
    outer: Size = 0
    for axis, size in enumerate(shape):
        if size == 1 or 0 in shape:
            index.append(0)
        else:
            quotient = position // product(shape[axis + 1 :])
            index.append(quotient - outer * size)
            outer = quotient
    return tuple(index)
