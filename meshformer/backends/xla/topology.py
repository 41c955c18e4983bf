"""Compiles for accelerators that are not there, to check a step and report the memory it needs."""

import importlib
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from meshformer.backends.accelerators import has_tpu, xla_platform
from meshformer.backends.chips import Chip, chip_of_topology
from meshformer.backends.xla import internals
from meshformer.backends.xla.attention.choice import Chooser
from meshformer.backends.xla.compiling import lower, memory_of
from meshformer.backends.xla.devices import mesh_of
from meshformer.backends.xla.linking import attention_blocks
from meshformer.backends.xla.options import compiled
from meshformer.backends.xla.runtime import jax
from meshformer.errors import MeshformerError
from meshformer.io.units import counted, in_bytes
from meshformer.program import Program

# libtpu would otherwise ask a cloud's metadata server for these. The accelerator type is only a
# placeholder, which the topology's name overrides.
_NO_CLOUD = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# The description of a GPU. Its fixed figures hardly affect the memory that a step needs.
_GPU = """
gpu_device_info {{
  cuda_compute_capability {{ major: {chip.capability[0]} minor: {chip.capability[1]} }}
  core_count: {chip.cores} device_memory_size: {chip.memory} memory_bandwidth: {chip.bandwidth:.0f}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376
  shared_memory_per_core: 102400 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  fpus_per_core: 128 l2_cache_size: 41943040 clock_rate_ghz: 1.8
}}
platform_name: "CUDA" device_description_str: "{chip.kind}"
runtime_version {{ major: 13 minor: 0 }}
"""
# The number of documents assumed in a packed row, which decides a GPU's attention kernel.
_USUAL_SEGMENTS = 8
_EXAMPLES = "Write one such as v5e:4x4, v5p:2x2x4 or v6e:8x8, or for GPUs h100:64."


def _describe(name: str, platform: str, **options: str) -> list[jax.Device]:
    describe = importlib.import_module("jax.experimental.topologies").get_topology_desc
    try:
        return describe(name, platform, **options).devices
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise MeshformerError(
            f"the compiler does not know the topology {name!r}: {_first_line(error)}\n{_EXAMPLES}"
        ) from error


def _require(package: str, kind: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise MeshformerError(
            f"--topology needs the {kind}'s compiler. Run "
            f"`pip install 'jax[{extra}]'`, which needs Linux and no {kind}."
        )


def _tpus(name: str) -> list[jax.Device]:
    _require("libtpu", "TPU", "tpu")
    if not has_tpu():
        os.environ |= _NO_CLOUD | os.environ.copy()
    return _describe(name, "tpu")


def _gpus(name: str, chip: Chip, wanted: int) -> list[jax.Device]:
    if not re.fullmatch(rf"\w+:{wanted}", name):
        raise MeshformerError(
            f"mesh_shape has {counted(wanted, 'device')}, so write the topology {name} as "
            f"{name.partition(':')[0]}:{wanted}, or change the mesh."
        )
    _require("jax_plugins", "GPU", "cuda13")
    if not xla_platform():
        # Some versions of the plugin would ask the missing driver for its version, and give up.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    # JAX finds its plugins as it starts.
    jax.devices()
    each = math.gcd(wanted, chip.devices_per_host)
    shape = f"{wanted // each}x1x{each}"
    return _describe(name, "cuda", target_config=_GPU.format(chip=chip), topology=shape)


class Topology:
    """A mesh of absent accelerators, named like `v5e:4x4` or `h100:64`, to compile for."""

    def __init__(self, name: str, axes: dict[str, int]) -> None:
        if not xla_platform() and not internals.has_started():
            jax.config.update("jax_platforms", "cpu")
        chip, size = chip_of_topology(name), math.prod(axes.values())
        self._gpu = chip if chip and chip.platform == "gpu" else None
        devices = _gpus(name, self._gpu, size) if self._gpu else _tpus(name)
        if size != len(devices):
            raise MeshformerError(
                f"the topology {name} has {counted(len(devices), 'device')}, and mesh_shape has "
                f"{size}. Make them the same."
            )
        self.platform = "gpu" if self._gpu else "tpu"
        self.mesh, self._choose = mesh_of(axes, devices), Chooser(self.platform)
        self._facts = {"topology": name, "devices": size, "device_kind": devices[0].device_kind}

    def compile(self, program: Program) -> jax.stages.Compiled:
        segments = _USUAL_SEGMENTS if self._gpu else None
        kernels = {x: self._choose(x, segments) for x in attention_blocks(program.code)}
        lowered, kind = lower(program, self.mesh, kernels), self.mesh.devices.flat[0].device_kind
        mocks = {"xla_gpu_mock_custom_calls": True} if self._gpu else {}
        return compiled(lowered, self.platform, False, self.mesh.size, kind, program.exact, **mocks)

    def judge(self, programs: Sequence[Program]) -> dict[str, Any]:
        """Reports whether all programs are `accepted`, and a device's memory for the largest."""
        try:
            needs = [memory_of(self.compile(program)) for program in programs]
        except jax.errors.JaxRuntimeError as error:
            return self._facts | {"accepted": False, "reason": _first_line(error)}
        memory = max(needs, key=lambda x: x["peak"])
        # A GPU's compiler does not check that a program fits in memory.
        if self._gpu and memory["peak"] > (usable := self._gpu.usable_memory):
            reason = f"Each device needs {in_bytes(memory['peak'])}, and has {in_bytes(usable)}."
            return self._facts | {"accepted": False, "reason": reason, "memory": memory}
        return self._facts | {"accepted": True, "memory": memory}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
