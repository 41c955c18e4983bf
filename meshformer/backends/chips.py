"""The specifications of accelerators, for planning and compiling on a machine without them."""

import re
from typing import NamedTuple

# The share of a GPU's memory that XLA reserves. NCCL, cuDNN and the driver need the rest.
GPU_MEMORY_SHARE = 0.9


class Chip(NamedTuple):
    """An accelerator's published specifications, in bytes and bytes a second.

    `kind` is the name that the device reports, and `bandwidth` is that of its memory. `link` is the
    bandwidth to devices of the same host, and `host_link` to other hosts. Both are for one device,
    in one direction. A GPU also has a compute `capability` and a number of `cores`.
    """

    kind: str
    memory: float
    bandwidth: float
    link: float
    host_link: float
    devices_per_host: int
    capability: tuple[int, int] | None = None
    cores: int = 0

    @property
    def platform(self) -> str:
        return "gpu" if self.capability else "tpu"

    @property
    def usable_memory(self) -> float:
        return self.memory * (GPU_MEMORY_SHARE if self.capability else 1)


# The links assume that each SXM GPU has one InfiniBand port, that eight L4s share 100 Gb/s, and
# that a TPU sends in both directions round one ring of its torus.
CHIPS = {
    "a100": Chip("NVIDIA A100-SXM4-80GB", 80 * 2**30, 2039e9, 300e9, 25e9, 8, (8, 0), 108),
    "h100": Chip("NVIDIA H100 80GB HBM3", 81559 * 2**20, 3350e9, 450e9, 50e9, 8, (9, 0), 132),
    "h200": Chip("NVIDIA H200", 143771 * 2**20, 4800e9, 450e9, 50e9, 8, (9, 0), 132),
    "b200": Chip("NVIDIA B200", 183359 * 2**20, 7700e9, 900e9, 50e9, 8, (10, 0), 148),
    "l4": Chip("NVIDIA L4", 23034 * 2**20, 300e9, 32e9, 1.5e9, 8, (8, 9), 58),
    "tpu_v4": Chip("TPU v4", 32 * 2**30, 1200e9, 100e9, 100e9, 4),
    "tpu_v5e": Chip("TPU v5 lite", 16 * 2**30, 819e9, 90e9, 90e9, 4),
    "tpu_v5p": Chip("TPU v5", 95 * 2**30, 2765e9, 180e9, 180e9, 4),
    "tpu_v6e": Chip("TPU v6 lite", 32 * 2**30, 1640e9, 180e9, 180e9, 4),
}
# The manufacturers' dense TFLOP/s in half precision and in float32. The first key that occurs in a
# device's name applies. A TPU needs six passes for a float32 product.
TERAFLOPS = {
    "H100 PCIe": (756, 51),
    "H100 NVL": (835, 60),
    "H200 NVL": (835, 60),
    "H100": (989, 67),
    "H200": (989, 67),
    "GB200": (2500, 80),
    "B200": (2250, 75),
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
    "L40": (181, 90.5),
    "L4": (121, 30.3),
    "TPU v4": (275, 275 / 6),
    "TPU v5 lite": (197, 197 / 6),
    "TPU v5": (459, 459 / 6),
    "TPU v6 lite": (918, 918 / 6),
}


def maker_name(device_kind: str) -> str | None:
    """The key of `TERAFLOPS` that a device's name contains. An `L40` does not match `L4`."""
    found = (name for name in TERAFLOPS if re.search(rf"{name}(?!\d)", device_kind))
    return next(found, None)


def chip_name(text: str) -> str | None:
    """The key of `CHIPS` for a name that a user types, such as `H100`, `tpu-v5e` or `v5e`."""
    name = text.lower().replace("-", "_")
    return next((key for key in (name, f"tpu_{name}") if key in CHIPS), None)


def chip_of_kind(device_kind: str) -> str | None:
    """The key of `CHIPS` for the name that a device reports, or None if it is unknown."""
    found = maker_name(device_kind)
    return next((name for name, chip in CHIPS.items() if maker_name(chip.kind) == found), None)


def chip_of_topology(topology: str) -> Chip | None:
    """The chip that a topology such as `v5e:4x4` or `h100:64` names, or None if unknown."""
    return CHIPS.get(chip_name(topology.partition(":")[0]) or "")
