"""Lowers a step's graph to a program. Nothing is allocated or run."""

import dataclasses
import re

from meshformer.compat import describe_handle, eagerly, tf, tf1, with_captures_as_constants
from meshformer.compiler import lockstep
from meshformer.compiler.exact import lower_exactly
from meshformer.compiler.flops import graph_flops
from meshformer.compiler.generation import nest_generation
from meshformer.compiler.inexact import refuse_inexact
from meshformer.compiler.meshes.base import LaidOutTensor, SlicedMesh
from meshformer.compiler.meshes.placement import PlacementMesh
from meshformer.compiler.meshes.simd import SimdMesh
from meshformer.compiler.meshes.xla import XlaMesh
from meshformer.compiler.packed_flops import packed_flops
from meshformer.compiler.schedule import gathered_dtypes, hoisted, needed, serialize
from meshformer.compiler.step_graph import StepGraph, build_graph, tensor_specs
from meshformer.errors import MeshformerError
from meshformer.program import Program, Target
from meshformer.program.program import by_array

_DEVICE = tf.TensorSpec([], tf.int32)
_SYMBOL = r'@("[^"]*"|[\w$.]+)'


def lower(step: StepGraph, target: Target) -> Program:
    with eagerly():
        if target.mesh_impl == "xla":
            return _stablehlo(step, target)
        return _function(step, target)


def trace(step: StepGraph, target: Target) -> Program:
    """Traces a step for inspection only. On any mesh, its `code` is a TensorFlow function."""
    with eagerly():
        if target.mesh_impl == "xla":
            return _stablehlo(step, target, converts=False)
        return _function(step, target)


def _outputs(step: StepGraph, given: list[tf.Tensor], impl: SlicedMesh) -> dict[str, tf.Tensor]:
    """Builds the graph again, on the features of a trace, and lowers it."""
    features = {name: x for (name, _, _), x in zip(step.signature, given, strict=False)}
    if "step_seed" in features:
        impl.step_seed = features["step_seed"][0] + features["row_index"][0]
    built = [build_graph(step.build, own) for own in lockstep.features_of_each(features)]
    for mesh, outputs in built:
        operations = mesh.graph.operations
        operations[:] = hoisted(needed(operations, outputs.values()))
        impl.gathered_dtypes |= gathered_dtypes(operations, outputs.values())
        if impl.target.exact:
            lower_exactly(operations)
        operations[:] = nest_generation(operations, impl)
    lowerings = lockstep.lower_together([mesh for mesh, _ in built], impl)
    return lockstep.joint_outputs(
        [
            {name: lowering.export_to_tf_tensor(x) for name, x in outputs.items()}
            for (_, outputs), lowering in zip(built, lowerings, strict=True)
        ]
    )


def _function(step: StepGraph, target: Target) -> Program:
    """Lowers a step to a TensorFlow function, for the SIMD or the placement mesh.

    The function takes each array as a resource handle: the calling device's handle on the SIMD
    mesh, and one for each device on the placement mesh.
    """
    arrays, copies = by_array(step.variables.values()), len(target.device_names) or 1
    made: list[tuple[SlicedMesh, list[str]]] = []

    def program(device: tf.Tensor, *arguments: tf.Tensor) -> list[tf.Tensor]:
        given, handles = iter(arguments[len(step.signature) :]), {}
        for name, spec in arrays.items():
            handles[name] = LaidOutTensor([next(given) for _ in range(copies)])
            for handle in handles[name].tensor_list:
                describe_handle(handle, spec.shard_shape, tf.as_dtype(spec.held_dtype))
        impl: SlicedMesh
        if target.mesh_impl == "placement":
            impl = PlacementMesh(step.mesh, target, handles)
        else:
            impl = SimdMesh(step.mesh, target, handles, device)
        outputs = _outputs(step, list(arguments), impl)
        made.append((impl, list(outputs)))
        # The extra result makes even a step without outputs wait for its side effects.
        with tf.control_dependencies(serialize(tf1.get_default_graph(), list(outputs.values()))):
            return [*outputs.values(), tf.identity(device)]

    handles = [tf.TensorSpec([], tf.resource)] * (len(arrays) * copies)
    function = tf1.wrap_function(program, [_DEVICE, *tensor_specs(step.signature), *handles])
    impl, names = made[0]
    flops = graph_flops(function.graph) * step.mesh.size // copies
    return Program(function, step.signature, step.variables, names, [], flops, impl.traffic)


def _stablehlo(step: StepGraph, target: Target, converts: bool = True) -> Program:
    """Lowers a step for the XLA mesh. Unless it `converts`, the code is left as a trace."""
    arrays = by_array(step.variables.values())
    made: list[tuple[XlaMesh, list[str], list[str], int]] = []

    def program(device: tf.Tensor, *arguments: tf.Tensor) -> list[tf.Tensor]:
        given = dict(zip(arrays, arguments[len(step.signature) :], strict=True))
        stacked = [name for name, spec in arrays.items() if spec.stack]
        impl = XlaMesh(step.mesh, target, given, stacked, device)
        outputs = _outputs(step, list(arguments), impl)
        updated = {name: x for name, x in impl.arrays.items() if x is not given[name]}
        flops = graph_flops(tf1.get_default_graph()) * step.mesh.size
        made.append((impl, list(outputs), list(updated), flops))
        return [*outputs.values(), *updated.values()]

    state = [tf.TensorSpec(x.shard_shape, tf.as_dtype(x.held_dtype)) for x in arrays.values()]
    function = tf.function(program, jit_compile=True, autograph=False)
    arguments = _DEVICE, *tensor_specs(step.signature), *state
    code = function.get_concrete_function(*arguments)
    impl, outputs, updated, flops = made[0]
    traced = Program(code, step.signature, step.variables, outputs, updated, flops, impl.traffic)
    if not converts:
        return traced
    packed = packed_flops(code.graph) * step.mesh.size if target.attention_kernel else 0
    if any(x.dtype == tf.resource for x in code.captured_inputs):
        raise _not_for_xla("it uses a tf.Variable or a lookup table that was made outside it.")
    if code.captured_inputs:
        # Captured tensors would become extra arguments of the program, which nothing feeds.
        function = tf.function(with_captures_as_constants(code), jit_compile=True, autograph=False)
    try:
        convert = function.experimental_get_compiler_ir(*arguments)
        # Exact mode's errors name the op, and only the HLO text has those names.
        text, named = convert(stage="stablehlo"), convert(stage="hlo") if target.exact else ""
    except (ValueError, tf.errors.OpError) as error:
        reason = str(error).strip().splitlines()[0].removeprefix("Failed getting HLO text: '")
        raise _not_for_xla(reason) from error
    refuse_inexact(named)
    text = _with_numbered_functions(text)
    return dataclasses.replace(traced, code=text, packed_flops=packed, exact=target.exact)


def _with_numbered_functions(text: str) -> str:
    """Renames the StableHLO module and its private functions by their order in the text.

    TensorFlow's own names include a count of everything that the process has traced. The names are
    part of the key of JAX's compilation cache, so a resumed run would otherwise compile its step
    again.
    """
    defined = re.findall(rf"^\s*(?:module|func\.func private) {_SYMBOL}", text, re.MULTILINE)
    names = {name: f"function_{number}" for number, name in enumerate(defined)}
    return re.sub(_SYMBOL, lambda match: f"@{names.get(match[1], match[1])}", text)


def _not_for_xla(reason: str) -> MeshformerError:
    return MeshformerError(
        f"XLA cannot compile this model: {reason}\n"
        "GPUs, TPUs and several workers always use XLA. Write the layer with operations that XLA "
        "has, or run one process on a CPU: set mesh_impl=simd, leave out --workers, and hide any "
        "accelerator with JAX_PLATFORMS=cpu."
    )
