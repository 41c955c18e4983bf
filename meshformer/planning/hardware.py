"""What one device can do, and how long work takes on it. Rates are per second."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from meshformer import process
from meshformer.backends import cluster_spec
from meshformer.config.errors import MeshformerError, suggestion
from meshformer.config.mesh import MeshSpec
from meshformer.planning.machine import accelerator, core_rates, sharers_here
from meshformer.program import Transfer


class Work(NamedTuple):
    """FLOPs of matrix products, bytes read and written, and how many ops and kernels start."""

    flops: float = 0
    moved: float = 0
    ops: float = 0
    kernels: float = 0


def total(works: list[Work]) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))


@dataclass(frozen=True)
class Hardware:
    """Links are one device's, in one direction. Work reaches `efficiency` of the device's rates."""

    name: str
    memory: float
    flops: float
    half_flops: float
    bandwidth: float
    link: float
    host_link: float
    devices_per_host: int
    efficiency: float = 0.7
    latency: float = 5e-6
    host_latency: float = 15e-6
    op_seconds: float = 5e-6
    kernel_seconds: float = 10e-6

    def overridden(self, **values: float | None) -> "Hardware":
        """Values of None change nothing. `flops` sets the rate of every precision."""
        given: dict = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            if not 0 < value < math.inf:
                raise MeshformerError(f"{name} must be a number above 0, and is {value:g}.")
        if "flops" in given:
            given.setdefault("half_flops", given["flops"])
        return dataclasses.replace(self, **given)

    def compute_seconds(self, work: Work, half: bool) -> float:
        busy = work.flops / (self.half_flops if half else self.flops) + work.moved / self.bandwidth
        starts = work.ops * self.op_seconds + work.kernels * self.kernel_seconds
        return busy / self.efficiency + starts

    def transfer_seconds(self, transfer: Transfer, mesh: MeshSpec) -> float:
        """Bytes as on a ring, and latency as on a tree."""
        size, local = _group(tuple(mesh.axes.items()), transfer.axes, self.devices_per_host)
        share, depth = (size - 1) / size, math.ceil(math.log2(size))
        copies, rounds = {
            "allreduce": (2 * share, 2 * depth),
            "allconcat": (size - 1, depth),
            "shift": (1, 1),
        }.get(transfer.kind, (share, depth))
        rate, latency = self.link, self.latency
        if local < size:
            # A ring may leave a host by the links of all its members there.
            links = local if transfer.kind in ("allreduce", "allconcat", "reduce_scatter") else 1
            rate, latency = min(self.link, links * self.host_link), self.host_latency
        return copies * transfer.bytes / rate + rounds * latency


@functools.cache
def _group(
    mesh: tuple[tuple[str, int], ...], axes: tuple[str, ...], per_host: int
) -> tuple[int, int]:
    """How many devices talk along `axes`, and how many of them share a host."""
    members, stride = [0], 1
    for axis, size in reversed(mesh):
        if axis in axes:
            members = [first + index * stride for first in members for index in range(size)]
        stride *= size
    return len(members), sum(member < per_host for member in members)


# The makers' dense peak rates. Float32 products run as TF32 on the GPUs and as bfloat16 on the
# TPU. A GPU has one InfiniBand port; a TPU uses both ways round one ring of its torus.
ACCELERATORS = {
    "a100": Hardware("a100", 80e9, 156e12, 312e12, 2039e9, 300e9, 25e9, 8),
    "h100": Hardware("h100", 80e9, 495e12, 989e12, 3350e9, 450e9, 50e9, 8),
    "tpu_v4": Hardware("tpu_v4", 32 * 2**30, 275e12, 275e12, 1200e9, 100e9, 100e9, 4),
}
# A larger mesh is not meant for this machine.
_MOST_AT_HAND = 8


def cpu(sharers: int) -> Hardware:
    """One of `sharers` logical devices on this machine. Its link is a copy and a sum in memory."""
    core, cores = core_rates(), process.cores() / sharers
    turns = max(1.0, 1 / cores)
    return Hardware(
        "cpu",
        memory=process.machine_memory() / sharers,
        flops=core.flops * cores,
        half_flops=core.half_flops * cores,
        bandwidth=core.bandwidth * cores,
        link=core.bandwidth / 6 / turns,
        host_link=0.2e9,
        devices_per_host=sharers,
        efficiency=1.0,
        latency=1e-4 * turns,
        host_latency=2e-3,
        op_seconds=2e-6 * turns,
        kernel_seconds=50e-6 * turns,
    )


def profile(name: str | None, devices: int) -> Hardware:
    """A device of a mesh of `devices`, by its name. Without one, a large mesh is of A100s."""
    if name is None:
        return at_hand(devices) if devices <= _MOST_AT_HAND else ACCELERATORS["a100"]
    key = name.lower().replace("-", "_")
    if key == "cpu":
        return cpu(devices)
    if key not in ACCELERATORS:
        known = ["cpu", *ACCELERATORS]
        raise MeshformerError(f"unknown hardware {name!r}. {suggestion(name, known)}")
    return ACCELERATORS[key]


def at_hand(devices: int) -> Hardware:
    """The devices that a trainer in this process gets. A GPU that is no H100 counts as an A100."""
    if not (found := accelerator()):
        per_worker = max(1, devices // cluster_spec().size)
        return cpu(sharers_here(devices)).overridden(devices_per_host=per_worker)
    name, memory = found
    key = "tpu_v4" if name == "TPU" else "h100" if "H100" in name else "a100"
    return ACCELERATORS[key].overridden(memory=memory, devices_per_host=sharers_here(devices))
