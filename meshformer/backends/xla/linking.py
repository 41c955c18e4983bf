"""Wraps a program's StableHLO as a JAX function, and lowers its custom calls for the platform."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshformer.backends.xla import exact
from meshformer.backends.xla.attention.base import Segments
from meshformer.backends.xla.attention.choice import KernelChoice
from meshformer.backends.xla.collectives import COLLECTIVES, collectives_for
from meshformer.backends.xla.cpu import library
from meshformer.backends.xla.grouped_products import Method, choose_method
from meshformer.backends.xla.runtime import Primitive, ir, jax, mlir
from meshformer.program.attention import Block
from meshformer.program.grouped_product import GroupedProduct
from meshformer.program.program import CUSTOM_CALL_PREFIX

Kernels = Mapping[Block, KernelChoice | None]
Methods = Mapping[GroupedProduct, Method]

_PRODUCTS = ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution")
_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}


def _abstract(tensor: ir.RankedTensorType) -> jax.core.ShapedArray:
    name = str(tensor.element_type)
    kind = name.rstrip("0123456789")
    dtype = "bool" if name == "i1" else _KINDS[kind] + name.removeprefix(kind)
    return jax.core.ShapedArray(tuple(tensor.shape), np.dtype(dtype))


def _described(op: ir.Operation) -> tuple[str, dict[str, Any]] | None:
    """The kind and the settings of one of our custom calls, or None for any other operation."""
    name = op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""
    if not name.startswith(CUSTOM_CALL_PREFIX):
        return None
    settings = json.loads(bytes.fromhex(op.attributes["backend_config"].value))
    return name.removeprefix(CUSTOM_CALL_PREFIX), settings


def _operations(module: ir.Module) -> list[ir.Operation]:
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _settings(text: str) -> list[dict[str, Any]]:
    """The settings of each of our custom calls in a program's StableHLO."""
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        return [settings for _, settings in filter(None, map(_described, _operations(module)))]


def attention_blocks(text: str) -> list[Block]:
    """The attention blocks that this program leaves to a fused kernel."""
    if f"{CUSTOM_CALL_PREFIX}attention" not in text:
        return []
    return list(dict.fromkeys(Block(*x["block"]) for x in _settings(text) if "block" in x))


def _grouped_products(text: str) -> list[GroupedProduct]:
    if f"{CUSTOM_CALL_PREFIX}grouped_product" not in text:
        return []
    return [GroupedProduct(*x["product"]) for x in _settings(text) if "product" in x]


def collective_axes(text: str) -> list[tuple[str, ...]]:
    """The sets of mesh axes along which a program communicates."""
    found = (x["over"] for x in _settings(text) if "over" in x)
    return sorted({(over,) if isinstance(over, str) else tuple(over) for over in found})


def _attention(kind: str, choice: KernelChoice | None, *operands: jax.Array) -> Sequence[jax.Array]:
    count = 2 if kind == "attention" else 3
    (queries, keys, visible, *given), ours = operands[:-count], operands[-count:]
    if not choice:
        return ours
    run = choice.kernel.attend if kind == "attention" else choice.kernel.gradients
    results = run(choice.block, Segments(queries, keys), visible, *given)
    return [x.astype(own.dtype) for x, own in zip(results, ours, strict=True)]


def _function_for(
    platform: str, kind: str, settings: dict[str, Any], kernels: Kernels, methods: Methods
) -> Callable[..., Sequence[jax.Array]]:
    """The JAX function that one of our custom calls stands for."""

    def function(*operands: jax.Array) -> Sequence[jax.Array]:
        if kind in library.KERNELS:
            return library.call(kind, *operands, **settings)
        if kind in COLLECTIVES:
            return [collectives_for(platform)[kind](*operands, **settings)]
        if kind == "grouped_product":
            product = GroupedProduct(*settings["product"])
            return [methods[product](product, *operands)]
        return _attention(kind, kernels[Block(*settings["block"])], *operands)

    return function


def _replace(
    context: mlir.LoweringRuleContext,
    call: ir.Operation,
    function: Callable[..., Sequence[jax.Array]],
    has_64_bits: bool,
) -> None:
    """Replaces an operation with what JAX lowers for `function`."""
    kinds, readers = [result.type for result in call.results], []
    if isinstance(kinds[0], ir.TupleType):
        kinds = list(map(kinds[0].get_type, range(kinds[0].num_types)))
        readers = [use.owner for use in call.results[0].uses]
    inner = context.replace(
        primitive=None,
        avals_in=[_abstract(x.type) for x in call.operands],
        avals_out=list(map(_abstract, kinds)),
        tokens_out=None,
    )
    # Some versions of JAX append to the end of the block and ignore the insertion point, so the
    # operations are built in a scratch module and then moved.
    scratch = ir.Module.create()
    with ir.InsertionPoint(scratch.body), jax.enable_x64(has_64_bits):
        values = mlir.lower_fun(function)(inner, *call.operands)
    for op in list(scratch.body.operations):
        op.move_before(call)
    for reader in readers:
        reader.results[0].replace_all_uses_with(values[reader.attributes["index"].value])
        reader.erase()
    for result, value in zip([] if readers else call.results, values, strict=False):
        result.replace_all_uses_with(value)
    call.erase()


def _link(
    context: mlir.LoweringRuleContext, module: ir.Module, kernels: Kernels, methods: Methods
) -> None:
    """Replaces our custom calls in a module, and gives its float32 products full precision."""
    calls = []
    highest = ir.ArrayAttr.get([ir.Attribute.parse("#stablehlo<precision HIGHEST>")] * 2)
    for op in _operations(module):
        if description := _described(op):
            calls.append((op, *description))
        elif op.name in _PRODUCTS and str(op.operands[0].type.element_type) == "f32":
            # A GPU would otherwise multiply in TF32, and a TPU in bfloat16.
            op.attributes["precision_config"] = highest
    (platform,) = context.module_context.platforms
    for call, kind, settings in calls:
        function = _function_for(platform, kind, settings, kernels, methods)
        # Collectives may carry 64-bit values, but JAX's kernels want 32-bit indices.
        _replace(context, call, function, has_64_bits=kind in COLLECTIVES)


def as_function(
    text: str, kernels: Kernels, mesh: jax.sharding.Mesh, is_exact: bool = False
) -> Callable[..., list[jax.Array]]:
    """Returns a JAX function that runs a program's StableHLO.

    Call it under `shard_map` over `mesh`, since the custom calls name that mesh's axes. If it
    `is_exact`, it takes one more argument, as `exact.hide_roundings` describes.
    """
    methods = {product: choose_method(product, mesh) for product in _grouped_products(text)}
    with mlir.make_ir_context():
        # The module needs a variable of its own, because its operations do not keep it alive.
        parsed = ir.Module.parse(text)
        main = next(
            function for function in parsed.body.operations if function.name.value == "main"
        )
        results = list(map(_abstract, main.type.results))

    def lower(context: mlir.LoweringRuleContext, *arguments: ir.Value) -> Sequence[ir.Value]:
        whole, step = context.module_context, ir.Module.parse(text)
        if is_exact:
            exact.hide_roundings(step)
        name = mlir.merge_mlir_modules(whole.module, "step", step, dst_symtab=whole.symbol_table)
        _link(context, whole.module, kernels, methods)
        for op in _operations(whole.module) if is_exact else ():
            if function := exact.exact_version(op):
                _replace(context, op, function, has_64_bits=True)
        kinds, callee = whole.symbol_table[name].type.results, ir.FlatSymbolRefAttr.get(name)
        return ir.Operation.create("func.call", kinds, list(arguments), {"callee": callee}).results

    primitive = Primitive("step")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: results)
    mlir.register_lowering(primitive, lower)
    return primitive.bind
