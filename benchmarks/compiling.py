"""Tracing and compiling for XLA as the model and the mesh grow: python -m benchmarks.compiling.

Each time is from the hparams to an executable training step, with no cache. With libtpu installed,
the TPU's compiler is timed too.
"""

import importlib.util
import statistics
from collections.abc import Callable

import meshformer as mf
from benchmarks.contest import print_table, race, ratio, seconds_of
from meshformer.backends.xla.compiling import lower
from meshformer.backends.xla.devices import find_mesh
from meshformer.backends.xla.runtime import jax
from meshformer.backends.xla.topology import Topology
from meshformer.compiler import Compiler
from meshformer.config.mesh import parse_mesh_shape
from meshformer.program import Step, Target


def compiling(blocks: int, mesh_shape: str, topology: str | None = None) -> Callable[[], float]:
    axes = parse_mesh_shape(mesh_shape)
    hparams = mf.get_hparams("meshformer_lm_tiny").update(
        decoder_layers=["att", "drd"] * blocks,
        mesh_shape=mesh_shape,
        batch_size=8 * axes["batch"],
        problem_hparams=mf.ProblemHParams({"targets": 256}),
    )
    mesh = Topology(topology, axes).mesh if topology else find_mesh(axes)[0]

    def run() -> None:
        compiler = Compiler(hparams, mf.MtfTransformer, Target("xla", "tpu" if topology else "cpu"))
        graph = compiler.check()
        assert graph
        lower(compiler.program(Step("train"), graph.signature), mesh, {}).compile()

    run()
    return lambda: seconds_of(run)


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    small = "batch:2;model:2"
    # The largest mesh first, since JAX makes its devices once.
    pairs = {
        "CPU, 256 devices ÷ 4": [(4, "batch:128;model:2"), (4, small)],
        "CPU, 32 blocks ÷ 4": [(32, small), (4, small)],
    }
    if importlib.util.find_spec("libtpu"):
        base = 4, small, "v5e:2x2"
        pairs["TPU, 32 blocks ÷ 4"] = [(32, small, "v5e:2x2"), base]
        pairs["TPU, 256 devices ÷ 4"] = [(4, "batch:128;model:2", "v5e:16x16"), base]
    rows = []
    for name, settings in pairs.items():
        large, base = race(dict(enumerate(compiling(*x) for x in settings)), 3).values()
        rows.append([name, ratio(large, base), f"{statistics.median(base):.0f}"])
    print_table(["", "Time", "The base's seconds"], rows)


if __name__ == "__main__":
    main()
