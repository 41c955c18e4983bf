"""Has XLA compile a program for a mesh, whose devices need not exist."""

from typing import Any

import numpy as np

from meshformer.backends.xla import internals
from meshformer.backends.xla.linking import as_function
from meshformer.backends.xla.runtime import jax
from meshformer.backends.xla.variables import abstract_array
from meshformer.program import Program
from meshformer.program.program import by_array


def lower(program: Program, mesh: Any) -> Any:
    """A function of the features, the arrays that it updates, and those that it only reads.

    It gives the outputs and the updated arrays, which take the memory of the old ones.
    """
    call, everywhere = as_function(program.code), jax.sharding.PartitionSpec()
    specs = by_array(program.variables.values())
    updated, read = (
        [abstract_array(specs[name], mesh, specs[name].leading) for name in names]
        for names in (program.updated, program.read)
    )

    def on_device(features: list[Any], updated: list[Any], read: list[Any]) -> tuple[Any, Any]:
        arrays = dict(zip([*program.updated, *program.read], [*updated, *read], strict=True))
        device = jax.lax.axis_index(mesh.axis_names)
        results = call(device, *features, *(arrays[name] for name in specs))
        return results[: len(program.outputs)], results[len(program.outputs) :]

    updated_axes, read_axes = ([x.sharding.spec for x in arrays] for arrays in (updated, read))
    step = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(everywhere, updated_axes, read_axes),
        out_specs=(everywhere, updated_axes),
        check_vma=False,
    )
    whole = jax.sharding.NamedSharding(mesh, everywhere)
    features = [
        jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=whole)
        for _, shape, dtype in program.signature
    ]
    shardings = whole, [x.sharding for x in updated]
    with internals.with_64_bits():
        jitted = jax.jit(step, donate_argnums=1, out_shardings=shardings)
        return jitted.lower(features, updated, read)


def memory_of(compiled: Any) -> dict[str, int]:
    """The bytes that one device holds while an executable runs, by kind."""
    found = compiled.memory_analysis()
    parts = {
        "arguments": found.argument_size_in_bytes,
        "outputs": found.output_size_in_bytes - found.alias_size_in_bytes,
        "temporaries": found.temp_size_in_bytes,
        "code": found.generated_code_size_in_bytes,
    }
    return parts | {"peak": sum(parts.values())}
