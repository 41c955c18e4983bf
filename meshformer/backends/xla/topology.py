"""The TPU's own compiler on a machine without a TPU: would a step run, and in how much memory?"""

import importlib
import importlib.util
import math
import os
from collections.abc import Sequence
from typing import Any

from meshformer.backends.accelerators import has_tpu, xla_platform
from meshformer.backends.xla import internals
from meshformer.backends.xla.attention.choice import Chooser
from meshformer.backends.xla.compiling import lower, memory_of
from meshformer.backends.xla.devices import mesh_of
from meshformer.backends.xla.linking import attention_blocks
from meshformer.backends.xla.options import compiled
from meshformer.backends.xla.runtime import jax
from meshformer.config.errors import MeshformerError
from meshformer.program import Program

# What libtpu would ask of a cloud's metadata server. The topology's own name overrules the type.
_NO_CLOUD = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class Topology:
    def __init__(self, name: str, axes: dict[str, int]) -> None:
        if not importlib.util.find_spec("libtpu"):
            raise MeshformerError(
                "--topology needs the TPU's compiler. In meshformer's folder, run "
                "`pip install '.[tpu]'`, which needs Linux and no TPU."
            )
        if not xla_platform() and not internals.has_started():
            jax.config.update("jax_platforms", "cpu")
        describe = importlib.import_module("jax.experimental.topologies").get_topology_desc
        if not has_tpu():
            os.environ |= _NO_CLOUD | os.environ.copy()
        try:
            devices = describe(name, "tpu").devices
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise MeshformerError(
                f"the TPU's compiler does not know the topology {name!r}: "
                f"{_first_line(error)}\nWrite one such as v5e:4x4, v5p:2x2x4 or v6e:8x8."
            ) from error
        if (size := math.prod(axes.values())) != len(devices):
            raise MeshformerError(
                f"the topology {name} has {len(devices)} devices, and mesh_shape has {size}. "
                "Make them the same."
            )
        self.mesh, self._choose = mesh_of(axes, devices), Chooser("tpu")
        self._facts = {"topology": name, "devices": size, "device_kind": devices[0].device_kind}

    def compile(self, program: Program) -> Any:
        kernels = {block: self._choose(block, None) for block in attention_blocks(program.code)}
        return compiled(lower(program, self.mesh, kernels), "tpu", False, self.mesh.size)

    def judge(self, programs: Sequence[Program]) -> dict[str, Any]:
        """Whether all are `accepted`, and the bytes a device of the one that needs the most."""
        try:
            needs = [memory_of(self.compile(program)) for program in programs]
        except jax.errors.JaxRuntimeError as error:
            return self._facts | {"accepted": False, "reason": _first_line(error)}
        return self._facts | {"accepted": True, "memory": max(needs, key=lambda x: x["peak"])}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
