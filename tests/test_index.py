"""The index algebra, against plain integer arithmetic."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from vkdelegate.runtime.graph.index import (
    Symbol,
    Variable,
    coordinate,
    flatten,
    limits,
    maximum,
    minimum,
    substitute,
    unflatten,
)

SYMBOL = Symbol("s", 1, 5, 3)
ATOMS = [Variable("i", 7), Variable("j", 4), Variable("k", SYMBOL.index), SYMBOL]
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}

divisors = st.one_of(
    st.integers(1, 12), st.tuples(st.just("*"), st.just(SYMBOL), st.integers(1, 4)), st.just(("+", SYMBOL, 1))
)
formulas = st.recursive(
    st.one_of(st.sampled_from(ATOMS), st.integers(-9, 9)),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["+", "-", "min", "max"]), inner, inner),
        st.tuples(st.sampled_from(["*", "//", "%"]), inner, divisors),
    ),
    max_leaves=7,
)


def compute(formula, leaf):
    if isinstance(formula, tuple):
        function = (OPERATIONS | {"min": minimum, "max": maximum})[formula[0]]
        return function(compute(formula[1], leaf), compute(formula[2], leaf))
    return formula if isinstance(formula, int) else leaf(formula)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(formulas)
def test_simplifying_keeps_the_value_and_the_limits_hold(formula):
    simplified = compute(formula, lambda atom: atom.index)
    low, high = limits(simplified)
    for size in (1, 2, 5):
        for point in itertools.product(range(7), range(4), range(size), [size]):
            values = dict(zip(ATOMS, point, strict=True))
            assert low <= substitute(simplified, values.get) == compute(formula, values.get) <= high


def test_a_view_of_a_view_cancels():
    length = Symbol("length", 1, 512, 8).index
    position = coordinate("i", length * 768)
    for shape in ((length, 12, 64), (1, length, 768), (12, length, 64), (3, 4, length, 8, 8)):
        assert flatten(unflatten(position, shape), shape) == position
