"""Makes a JAX function of a program's StableHLO, and fills its holes for the platform."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from meshformer.backends.xla.runtime import Primitive, ir, jax, mlir
from meshformer.program.program import HOLE_PREFIX

lax = jax.lax

_REDUCTIONS = {"SUM": lax.psum, "MAX": lax.pmax, "MIN": lax.pmin}
_HOLES: dict[str, Callable[..., Any]] = {
    "all_reduce": lambda x, over, reduction: _REDUCTIONS[reduction](x, tuple(over)),
    "all_gather": lambda x, over, axis: lax.all_gather(x, over, axis=axis, tiled=True),
    "reduce_scatter": lambda x, over, axis: lax.psum_scatter(
        x, over, scatter_dimension=axis, tiled=True
    ),
    "all_to_all": lambda x, over, split, concat: lax.all_to_all(x, over, split, concat, tiled=True),
    "permute": lambda x, over, pairs: lax.ppermute(x, over, list(map(tuple, pairs))),
}
_PRODUCTS = ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution")
_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}


def _abstract(tensor: Any) -> Any:
    name = str(tensor.element_type)
    kind = name.rstrip("0123456789")
    dtype = "bool" if name == "i1" else _KINDS[kind] + name.removeprefix(kind)
    return jax.core.ShapedArray(tuple(tensor.shape), np.dtype(dtype))


def _fill(context: Any, hole: Any) -> None:
    """Replaces one custom call with what JAX lowers in its place."""
    function = _HOLES[hole.attributes["call_target_name"].value.removeprefix(HOLE_PREFIX)]
    settings = json.loads(bytes.fromhex(hole.attributes["backend_config"].value))
    result, readers = hole.results[0], []
    if isinstance(kind := result.type, ir.TupleType):
        kind, readers = kind.get_type(0), [use.owner for use in result.uses]
    inner = context.replace(
        primitive=None,
        avals_in=[_abstract(x.type) for x in hole.operands],
        avals_out=[_abstract(kind)],
        tokens_out=None,
    )
    lower = mlir.lower_fun(lambda *xs: [function(*xs, **settings)])
    with ir.InsertionPoint(hole):
        (value,) = lower(inner, *hole.operands)
    for reader in readers:
        reader.results[0].replace_all_uses_with(value)
        reader.erase()
    if not readers:
        result.replace_all_uses_with(value)
    hole.erase()


def _link(context: Any, module: Any) -> None:
    holes = []
    highest = ir.ArrayAttr.get([ir.Attribute.parse("#stablehlo<precision HIGHEST>")] * 2)

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            if op.attributes["call_target_name"].value.startswith(HOLE_PREFIX):
                holes.append(op)
        elif op.name in _PRODUCTS and str(op.operands[0].type.element_type) == "f32":
            # A GPU would otherwise multiply in TF32, and a TPU in bfloat16.
            op.attributes["precision_config"] = highest
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for hole in holes:
        _fill(context, hole)


def as_function(text: str) -> Callable[..., list[Any]]:
    """For use under `shard_map`, whose axes the holes name."""
    with mlir.make_ir_context():
        # Named, because its operations do not keep it alive.
        parsed = ir.Module.parse(text)
        main = next(
            function for function in parsed.body.operations if function.name.value == "main"
        )
        results = list(map(_abstract, main.type.results))

    def lower(context: Any, *arguments: Any) -> Any:
        whole, step = context.module_context, ir.Module.parse(text)
        name = mlir.merge_mlir_modules(whole.module, "step", step, dst_symtab=whole.symbol_table)
        _link(context, whole.module)
        kinds, callee = whole.symbol_table[name].type.results, ir.FlatSymbolRefAttr.get(name)
        return ir.Operation.create("func.call", kinds, list(arguments), {"callee": callee}).results

    primitive = Primitive("step")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: results)
    mlir.register_lowering(primitive, lower)
    return primitive.bind
