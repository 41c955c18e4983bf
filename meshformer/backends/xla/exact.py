"""Rewrites a program's StableHLO for exact mode, so that none of XLA's choices changes a bit.

The compiler leaves two jobs to this file. First, sums within a device's slice are still ordinary
floating-point sums. Their terms are rounded to a grid, as `program.exact` describes.

Second, XLA rewrites arithmetic whenever it sees two operations together: it fuses a product and a
sum into one rounding, merges constants, and evaluates functions of constants with another library.
Which operations it sees together depends on where collectives and loops cut the program, and so on
the mesh. So each result that it could rewrite is hidden from it by `_hide`.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from meshformer.backends.xla.runtime import ir, jax
from meshformer.program.exact import EXPONENT_MASK, LEAST_SCALE, grid_bits, shift_of

jnp, lax = jax.numpy, jax.lax

_NARROW = {"f16": 16, "bf16": 16, "f32": 32}
_WIDTHS = _NARROW | {"f64": 64}
# Functions that XLA approximates. Their operands are hidden as well as their results.
_FUNCTIONS = {
    *("exponential", "exponential_minus_one", "log", "log_plus_one", "logistic", "tanh", "power"),
    *("sine", "cosine", "tan", "atan2", "sqrt", "rsqrt", "cbrt", "erf"),
}
_HIDDEN = {"multiply", "constant", "iota", "convert", "bitcast_convert", *_FUNCTIONS}
# Nothing is hidden in these operations' regions or initial values, which XLA must recognise.
_COMBINING = {"reduce", "reduce_window", "scatter", "sort", "select_and_scatter"}


def _kind(op: ir.Operation) -> str:
    return op.name.partition(".")[2]


def _element(value: ir.Value) -> str:
    return str(value.type.element_type) if isinstance(value.type, ir.RankedTensorType) else ""


def _on_grid(x: jax.Array, axes: Sequence[int], factors: int) -> jax.Array:
    largest = jnp.abs(x.astype(np.float32)).max(tuple(axes), keepdims=True)
    scale = jnp.maximum((largest.view(np.int32) & EXPONENT_MASK).view(np.float32), LEAST_SCALE)
    bits = grid_bits(math.prod(x.shape[axis] for axis in axes), factors)
    shift = scale.astype(np.float64) * shift_of(bits)
    return (x.astype(np.float64) + shift) - shift


def _rounded(wide: jax.Array, dtype: np.dtype) -> jax.Array:
    x = wide.astype(np.float32).astype(dtype)
    return jnp.where(x == 0, jnp.zeros_like(x), x)


def _sum(axes: Sequence[int], x: jax.Array, start: jax.Array) -> list[jax.Array]:
    return [_rounded(_on_grid(x, axes, 1).sum(tuple(axes)), x.dtype) + start]


def _product(numbers: jax.lax.DotDimensionNumbers, a: jax.Array, b: jax.Array) -> list[jax.Array]:
    factors = (_on_grid(x, axes, 2) for x, axes in zip((a, b), numbers[0], strict=True))
    return [_rounded(lax.dot_general(*factors, numbers), a.dtype)]


def _dimension_numbers(op: ir.Operation) -> jax.lax.DotDimensionNumbers:
    if _kind(op) == "dot":
        return ((op.operands[0].type.rank - 1,), (0,)), ((), ())
    text = str(op.attributes["dot_dimension_numbers"])

    def axes(name: str) -> tuple[int, ...]:
        found = re.search(rf"{name}_dimensions = \[(.*?)\]", text)
        return tuple(map(int, found[1].split(","))) if found else ()

    return tuple((axes(f"lhs_{x}"), axes(f"rhs_{x}")) for x in ("contracting", "batching"))


def exact_version(op: ir.Operation) -> Callable[..., list[jax.Array]] | None:
    """The exact replacement for an operation that sums floats, or None for other operations."""
    kind = _kind(op)
    if kind not in ("dot", "dot_general", "reduce") or _element(op.results[0]) not in _NARROW:
        return None
    if kind != "reduce":
        return functools.partial(_product, _dimension_numbers(op))
    if len(op.results) == 1 and "add" in (_kind(x.operation) for x in op.regions[0].blocks[0]):
        return functools.partial(_sum, list(ir.DenseI64ArrayAttr(op.attributes["dimensions"])))
    return None


def _make(name: str, result: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(f"stablehlo.{name}", [result], list(operands), attributes).result


def _hide(value: ir.Value, zero: ir.Value, before: ir.Operation) -> ir.Value:
    """Returns the same bits, through an `or` with a zero that XLA cannot know to be zero."""
    integer = ir.IntegerType.get_signless(_WIDTHS[_element(value)])
    kind = ir.RankedTensorType.get(value.type.shape, integer)
    with ir.InsertionPoint(before):
        zero = _make("convert", ir.RankedTensorType.get([], integer), zero)
        no_axes = ir.DenseI64ArrayAttr.get([])
        zeros = _make("broadcast_in_dim", kind, zero, broadcast_dimensions=no_axes)
        bits = _make("or", kind, _make("bitcast_convert", kind, value), zeros)
        return _make("bitcast_convert", value.type, bits)


def _may_be_rewritten(op: ir.Operation) -> bool:
    if _kind(op) not in _HIDDEN or _element(op.results[0]) not in _WIDTHS:
        return False
    # Widening a float changes no value, and shows XLA nothing new.
    return _kind(op) != "convert" or _element(op.operands[0]) not in _NARROW


def _hide_in(block: ir.Block, zero: ir.Value, hidden: dict[ir.Value, ir.Value | None]) -> None:
    """Hides the values that XLA could rewrite in one block of operations.

    `hidden` maps each value that must be hidden to its hidden copy, or to None if it has none yet.
    """
    hidden = dict(hidden)
    for op in [x.operation for x in block]:
        if op.name == "func.call":
            op = _with_argument(op, zero)
        for index, value in enumerate(list(op.operands)):
            is_initial = _kind(op) in _COMBINING and value.type.rank == 0
            is_approximated = _kind(op) in _FUNCTIONS and _element(value) in _WIDTHS
            if (value in hidden or is_approximated) and not is_initial:
                op.operands[index] = hidden[value] = hidden.get(value) or _hide(value, zero, op)
        for region in () if _kind(op) in _COMBINING else op.regions:
            _hide_in(region.blocks[0], zero, hidden)
        if _kind(op) in ("divide", "rsqrt") and _element(op.result) in _WIDTHS:
            op = _rewrite_division(op, zero)
        if _may_be_rewritten(op):
            hidden[op.results[0]] = None


def _ones(kind: ir.RankedTensorType) -> ir.Value:
    value = ir.DenseElementsAttr.get_splat(kind, ir.FloatAttr.get(kind.element_type, 1.0))
    return _make("constant", kind, value=value)


def _rewrite_division(op: ir.Operation, zero: ir.Value) -> ir.Operation:
    """Rewrites a division or an `rsqrt` so that XLA has only one way to compute it.

    XLA multiplies by the reciprocal only where a divisor is broadcast. This always multiplies by
    the reciprocal, in float64, which gives the correctly rounded quotient for a narrower type.
    `rsqrt` becomes a division too, because a CPU estimates it with an instruction whose result
    depends on the vector's width.
    """
    kind = op.result.type
    wide = ir.RankedTensorType.get(kind.shape, ir.F64Type.get())
    with ir.InsertionPoint(op):
        if _kind(op) == "rsqrt":
            operands = [_ones(kind), _hide(_make("sqrt", kind, op.operands[0]), zero, op)]
        else:
            operands = list(op.operands)
        dividend, divisor = (_make("convert", wide, x) for x in operands)
        reciprocal = _hide(_make("divide", wide, _ones(wide), divisor), zero, op)
        quotient = _make("convert", kind, _make("multiply", wide, dividend, reciprocal))
    op.result.replace_all_uses_with(quotient)
    op.erase()
    return quotient.owner.operation


def _with_argument(call: ir.Operation, argument: ir.Value) -> ir.Operation:
    kinds, callee = [x.type for x in call.results], {"callee": call.attributes["callee"]}
    operands = [*call.operands, argument]
    new = ir.Operation.create("func.call", kinds, operands, callee, ip=ir.InsertionPoint(call))
    for old, result in zip(call.results, new.results, strict=True):
        old.replace_all_uses_with(result)
    call.erase()
    return new.operation


def hide_roundings(step: ir.Module) -> None:
    """Hides rounded values from XLA throughout a module.

    Every function of the module gets one more argument, an int32 that must be fed as 0.
    """
    scalar = ir.RankedTensorType.get([], ir.IntegerType.get_signless(32))
    for function in step.body.operations:
        block, kind = function.regions[0].blocks[0], function.type
        zero = block.add_argument(scalar, ir.Location.unknown())
        longer = ir.FunctionType.get([*kind.inputs, scalar], kind.results)
        function.attributes["function_type"] = ir.TypeAttr.get(longer)
        if "arg_attrs" in function.attributes:
            del function.attributes["arg_attrs"]
        _hide_in(block, zero, {})
