"""Lowers a program for XLA on a mesh, whose devices need not exist."""

from typing import TypeAlias

import numpy as np

from meshformer.backends.xla.linking import Kernels, as_function
from meshformer.backends.xla.runtime import jax
from meshformer.backends.xla.variables import abstract_array
from meshformer.config.mesh import Partition
from meshformer.program import Program
from meshformer.program.program import by_array

Arrays: TypeAlias = list[jax.Array]


def feature_types(
    program: Program, mesh: jax.sharding.Mesh, rows: Partition | None = None
) -> list[jax.ShapeDtypeStruct]:
    """The shape, type and sharding of each of a program's features.

    Features are replicated by default. With `rows`, a feature's first axis is reshaped to the
    batch's dimensions, and each device is sent only its own rows.
    """

    def kind(shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
        axes: tuple[str | None, ...] = ()
        if rows and len(shape) > 1:
            shape, axes = (*rows.shape, *shape[1:]), rows.axes
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
        return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)

    return [kind(shape, dtype) for _, shape, dtype in program.signature]


def _whole(x: jax.Array, kind: jax.ShapeDtypeStruct, shape: tuple[int, ...]) -> jax.Array:
    """All-gathers the rows that each worker fed, since programs take the whole batch."""
    for axis, over in enumerate(kind.sharding.spec):
        x = jax.lax.all_gather(x, over, axis=axis, tiled=True) if over else x
    return x.reshape(shape)


def last_arguments(program: Program) -> list[np.int32]:
    """The extra argument of an exact program: a zero that XLA cannot fold into a constant."""
    return [np.int32(0)] if program.exact else []


def lower(
    program: Program, mesh: jax.sharding.Mesh, kernels: Kernels, rows: Partition | None = None
) -> jax.stages.Lowered:
    """Lowers a program to a JAX computation over the whole mesh.

    Its arguments are the features, the arrays that it updates, the arrays that it only reads, and
    the `last_arguments`. It returns the outputs and the updated arrays, which reuse the memory of
    the old ones.
    """
    call = as_function(program.code, kernels, mesh, program.exact)
    everywhere = jax.sharding.PartitionSpec()
    specs, kinds = by_array(program.variables.values()), feature_types(program, mesh, rows)
    updated, read = (
        [abstract_array(specs[name], mesh, specs[name].leading) for name in names]
        for names in (program.updated, program.read)
    )

    def on_device(
        features: Arrays, updated: Arrays, read: Arrays, *zero: jax.Array
    ) -> tuple[Arrays, Arrays]:
        arrays = dict(zip([*program.updated, *program.read], [*updated, *read], strict=True))
        device = jax.lax.axis_index(mesh.axis_names)
        batch = map(_whole, features, kinds, (shape for _, shape, _ in program.signature))
        results = call(device, *batch, *(arrays[name] for name in specs), *zero)
        return results[: len(program.outputs)], results[len(program.outputs) :]

    axes = [[x.sharding.spec for x in arrays] for arrays in (kinds, updated, read)]
    step = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(*axes, *(everywhere for _ in last_arguments(program))),
        out_specs=(everywhere, axes[1]),
        check_vma=False,
    )
    shardings = jax.sharding.NamedSharding(mesh, everywhere), [x.sharding for x in updated]
    with jax.enable_x64(True):
        jitted = jax.jit(step, donate_argnums=1, out_shardings=shardings)
        return jitted.lower(kinds, updated, read, *last_arguments(program))


def memory_of(compiled: jax.stages.Compiled) -> dict[str, int]:
    """The bytes that one device holds while an executable runs, by kind."""
    found = compiled.memory_analysis()
    parts = {
        "arguments": found.argument_size_in_bytes,
        "outputs": found.output_size_in_bytes - found.alias_size_in_bytes,
        "temporaries": found.temp_size_in_bytes,
        "code": found.generated_code_size_in_bytes,
    }
    return parts | {"peak": sum(parts.values())}
