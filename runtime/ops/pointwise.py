"""Pointwise operators. Each is one row: its overloads, and a function whose parameters name its arguments."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS, category, item_bytes, math_dtype, promote
from vkdelegate.runtime.graph.expr import FALSE, Expr, call, constant, lookup, number, where
from vkdelegate.runtime.graph.index import Shape
from vkdelegate.runtime.graph.values import Value
from vkdelegate.runtime.ops.common import operand
from vkdelegate.runtime.registry import Args, register_aten

Row = Callable[..., Expr]


def _is(value: Expr, wanted: float) -> bool:
    return value.kind == "constant" and value.detail == wanted


def _scaled(value: Expr, factor: Expr) -> Expr:
    return value if _is(factor, 1) else value * factor


def _test(function: str, value: Expr) -> Expr:
    return call(function, value, dtype="bool") if value.dtype in FLOATS else FALSE


def _only_floats(function: str, value: Expr) -> Expr:
    return call(function, value) if value.dtype in FLOATS else value


def _clamp(value: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
    value = value if low is None else call("maximum", value, low)
    return value if high is None else call("minimum", value, high)


def _divisor(value: Expr) -> Expr:
    """An integer divisor, which raises when it is zero."""
    if value.dtype in FLOATS or (value.kind == "constant" and value.detail):
        return value
    return value + number(lookup(value.equals(0).to("int32"), 1, "Integer division by zero."), value.dtype)


def _divide(value: Expr, other: Expr, mode: str | None) -> Expr:
    function = {None: "preciseDivide", "trunc": "truncDivide", "floor": "floorDivide"}[mode]
    return call(function, value, _divisor(other))


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.kind == "constant" and exponent.detail in (1, 2, 3, 4):
        return functools.reduce(Expr.__mul__, [base] * int(exponent.detail))
    if _is(exponent, 0.5) or _is(exponent, -0.5):
        return call("squareRoot" if exponent.detail > 0 else "inverseRoot", base)
    return call("power", base, exponent)


def _shift(function: str, value: Expr, count: Expr) -> Expr:
    bits = 8 * item_bytes(value.dtype)
    beyond = where(value < 0, constant(-1, value.dtype), 0) if function == "shiftRight" else constant(0, value.dtype)
    return where((count < 0) | (count >= bits), beyond, call(function, value, count))


def _sign(value: Expr) -> Expr:
    return value if value.dtype == "bool" else (value > 0).to(value.dtype) - (value < 0).to(value.dtype)


def _gate(value: Expr) -> Expr:
    return _clamp(value + 3, 0, 6) / 6


def _softplus(value: Expr) -> Expr:
    return call("logAddExp", value, 0)


def _round(value: Expr, decimals: Expr) -> Expr:
    require(value.dtype in FLOATS, "integers are not rounded to decimals")
    scale: float = 10 ** abs(decimals.detail)
    if decimals.detail < 0:
        return call("roundEven", call("preciseDivide", value, scale)) * scale
    return call("preciseDivide", call("roundEven", value * scale), scale)


def _calling(function: str) -> Row:
    return lambda self: call(function, self)


_FUNCTIONS = {
    "sqrt": "squareRoot",
    "rsqrt": "inverseRoot",
    "exp": "exponential",
    "exp2": "powerOfTwo",
    "expm1": "expMinusOne",
    "log": "logarithm",
    "log2": "logTwo",
    "log1p": "logOnePlus",
    "sin": "sine",
    "cos": "cosine",
    "tan": "tangent",
    "asin": "arcSine",
    "acos": "arcCosine",
    "atan": "arcTangent",
    "sinh": "hyperbolicSine",
    "cosh": "hyperbolicCosine",
    "tanh": "hyperbolicTangent",
    "asinh": "inverseHyperbolicSine",
    "acosh": "inverseHyperbolicCosine",
    "atanh": "inverseHyperbolicTangent",
    "erf": "errorFunction",
    "erfc": "errorFunctionComplement",
    "sigmoid": "sigmoid",
}

# Operands have the type of the result, with floats widened to float32.
_ARITHMETIC: dict[str, Row] = {
    **{overload: _calling(function) for overload, function in _FUNCTIONS.items()},
    "add.Tensor add.Scalar": lambda self, other, alpha: self + _scaled(other, alpha),
    "sub.Tensor sub.Scalar": lambda self, other, alpha: self - _scaled(other, alpha),
    "rsub.Tensor rsub.Scalar": lambda self, other, alpha: other - _scaled(self, alpha),
    "mul.Tensor mul.Scalar": lambda self, other: self * other,
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": lambda self, other, rounding_mode: _divide(
        self, other, rounding_mode
    ),
    "floor_divide floor_divide.Scalar": lambda self, other: _divide(self, other, "floor"),
    "fmod.Tensor fmod.Scalar": lambda self, other: call("truncRemainder", self, _divisor(other)),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": lambda self, other: call(
        "floorRemainder", self, _divisor(other)
    ),
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": lambda self, exponent: _power(self, exponent),
    "gcd": lambda self, other: call("greatestCommonDivisor", self, other),
    "neg": lambda self: -self,
    "abs": lambda self: self if self.dtype == "bool" else call("abs", self),
    "sign sgn": lambda self: _sign(self),
    "copysign.Tensor copysign.Scalar": lambda self, other: call("withSign", self, other),
    "reciprocal": lambda self: call("preciseDivide", 1, self),
    "log10": lambda self: call("logTwo", self) * math.log10(2),
    "logaddexp": lambda self, other: call("logAddExp", self, other),
    "atan2": lambda self, other: call("arcTangent2", self, other),
    "hypot": lambda self, other: call("hypotenuse", self, other),
    "floor": lambda self: _only_floats("floor", self),
    "ceil": lambda self: _only_floats("ceil", self),
    "trunc": lambda self: _only_floats("trunc", self),
    "round": lambda self: _only_floats("roundEven", self),
    "round.decimals": lambda self, decimals: _round(self, decimals),
    "angle": lambda self: where(self < 0, math.pi, where(_test("isNan", self), self, 0)),
    "maximum": lambda self, other: call("maximum", self, other),
    "minimum": lambda self, other: call("minimum", self, other),
    "fmax": lambda self, other: where(_test("isNan", self) | (self < other), other, self),
    "fmin": lambda self, other: where(_test("isNan", self) | (self > other), other, self),
    "clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor": lambda self, min, max: _clamp(
        self, min, max
    ),
    "hardtanh": lambda self, min_val, max_val: _clamp(self, min_val, max_val),
    "relu": lambda self: where(self < 0, 0, self),
    "relu6": lambda self: _clamp(self, 0, 6),
    "leaky_relu": lambda self, negative_slope: where(self > 0, self, self * negative_slope),
    "elu": lambda self, alpha, scale, input_scale: (
        where(self > 0, self, call("expMinusOne", self * input_scale) * alpha) * scale
    ),
    "gelu": lambda self, approximate: call({"none": "gelu", "tanh": "geluTanh"}[approximate], self),
    "silu": lambda self: self * call("sigmoid", self),
    "mish": lambda self: self * call("hyperbolicTangent", _softplus(self)),
    "softplus": lambda self, beta, threshold: where(self * beta > threshold, self, _softplus(self * beta) / beta),
    "hardsigmoid": lambda self: _gate(self),
    "hardswish": lambda self: self * _gate(self),
    "where.self": lambda condition, self, other: where(condition, self, other),
    "masked_fill.Scalar masked_fill.Tensor": lambda self, mask, value: where(mask, value, self),
    "bitwise_not": lambda self: ~self,
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": lambda self, other: call("bitAnd", self, other),
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": lambda self, other: self | other,
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": lambda self, other: call("bitXor", self, other),
    (
        "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar"
    ): lambda self, other: _shift("shiftLeft", self, other),
    (
        "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar"
    ): lambda self, other: _shift("shiftRight", self, other),
    "logical_not": lambda self: ~self,
    "logical_and": lambda self, other: self & other,
    "logical_or": lambda self, other: self | other,
    "logical_xor": lambda self, other: call("bitXor", self, other),
}

# Operands have their promoted type, and the result is bool.
_COMPARISONS: dict[str, Row] = {
    "eq.Tensor eq.Scalar": lambda self, other: self.equals(other),
    "ne.Tensor ne.Scalar": lambda self, other: ~self.equals(other),
    "lt.Tensor lt.Scalar": lambda self, other: self < other,
    "le.Tensor le.Scalar": lambda self, other: self <= other,
    "gt.Tensor gt.Scalar": lambda self, other: self > other,
    "ge.Tensor ge.Scalar": lambda self, other: self >= other,
    "isnan": lambda self: _test("isNan", self),
    "isinf": lambda self: _test("isInfinite", self),
    "signbit": lambda self: _test("signBit", self) if self.dtype in FLOATS else self < 0,
}


def result_type(operands: list[Any]) -> str:
    """`torch.result_type`: a 0-dim tensor counts only if its category is higher. Then Python numbers."""
    numbers = {bool: "bool", float: "float32"}
    tiers = (
        [value.dtype for value in operands if isinstance(value, Value) and value.rank],
        [value.dtype for value in operands if isinstance(value, Value) and not value.rank],
        [numbers.get(type(value), "int64") for value in operands if not isinstance(value, Value)],
    )
    return max((functools.reduce(promote, tier) for tier in tiers if tier), key=category)


def _register(overloads: str, row: Row, *, compares: bool) -> None:
    names = list(inspect.signature(row).parameters)

    def build(graph: ComputeGraph, args: Args) -> Value:
        given, shape = [args.get(name) for name in names], args.result.shape
        dtype = result_type(given) if compares else args.result.dtype

        def read(name: str, value: Any, index: Shape) -> Any:
            if value is None or isinstance(value, str):
                return value
            if compares and not isinstance(value, Value):
                return number(value, dtype).to(math_dtype(dtype))
            return operand(graph, value, index, shape, "bool" if name in ("condition", "mask") else dtype)

        def element(index: Shape) -> Expr:
            return row(*(read(name, value, index) for name, value in zip(names, given, strict=True))).to(
                args.result.dtype
            )

        finite = all(not isinstance(value, float) or math.isfinite(value) for value in given)
        require(finite or dtype in FLOATS or dtype == "bool", "an integer operator got an infinite scalar")
        return graph.map(shape, element)

    register_aten(overloads)(build)


for _overloads, _row in _ARITHMETIC.items():
    _register(_overloads, _row, compares=False)
for _overloads, _row in _COMPARISONS.items():
    _register(_overloads, _row, compares=True)
