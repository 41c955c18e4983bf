"""The platform and the kind of mesh that a program is compiled for."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Tiling(NamedTuple):
    """The sizes of the tiles in which the loss, attention and dropless experts are computed.

    The `_elements` fields limit the logits or attention scores that exist at a time. The `_rows`
    fields give the fewest rows that a tile may have.
    """

    loss_elements: int
    loss_rows: int
    attention_elements: int
    attention_rows: int
    # The smallest and the largest number of rows in a tile of dropless experts.
    expert_rows: tuple[int, int] = 64, 512


# Tiles stay in a core's cache, with enough rows for a matrix product at full speed.
CACHE_TILING = Tiling(2**22, 256, 2**20, 128)
# XLA compiles each tile separately, so its tiles are large and serve only to bound memory.
_XLA_TILING = {
    "cpu": Tiling(2**23, 256, 2**22, 128),
    "gpu": Tiling(2**29, 1024, 2**28, 1024, (256, 4096)),
    "tpu": Tiling(2**28, 1024, 2**27, 512, (256, 2048)),
}
_ATTENTION_KERNELS = {"gpu": "cudnn", "tpu": "splash"}
# Gradients are all-reduced together up to this many bytes. Packing costs two copies, which pays
# only for small tensors.
_BUCKET_BYTES = 2**18


@dataclass(frozen=True)
class Target:
    mesh_impl: str = "simd"
    platform: str = "cpu"
    # TensorFlow's name for each device of a placement mesh.
    device_names: tuple[str, ...] = ()
    # The fused kernel that the back end may put in the place of our own attention.
    attention_kernel: str | None = None
    # Whether results must be the same on every mesh, to the last bit. See `program.exact`.
    exact: bool = False

    def with_attention_kernel(self, name: str) -> "Target":
        """Returns this target with the kernel that the hparam `fused_attention=name` selects."""
        kernel = _ATTENTION_KERNELS.get(self.platform) if name == "auto" else name
        is_fused = self.mesh_impl == "xla" and kernel != "none" and not self.exact
        return replace(self, attention_kernel=kernel if is_fused else None)

    @property
    def tiling(self) -> Tiling:
        return _XLA_TILING[self.platform] if self.mesh_impl == "xla" else CACHE_TILING

    @property
    def overlaps(self) -> bool:
        """Whether collectives overlap with compute."""
        return self.mesh_impl == "xla" and self.platform != "cpu"

    @property
    def reduces_late(self) -> bool:
        """Whether a loop all-reduces one block's gradients while it works on the next block.

        On a TPU, the compiler is asked to overlap the all-reduces itself.
        """
        return self.mesh_impl == "xla" and self.platform == "gpu"

    @property
    def has_grouped_products(self) -> bool:
        """Whether dropless experts use `GroupedProduct`. On a CPU, tiles take less work."""
        return self.mesh_impl == "xla" and self.platform != "cpu"

    @property
    def bucket_bytes(self) -> int:
        """How many bytes of gradients share an all-reduce. XLA combines collectives itself."""
        return 0 if self.mesh_impl == "xla" else _BUCKET_BYTES
