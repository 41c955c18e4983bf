"""Chooses the fastest kernel that supports an attention block, and logs each choice once."""

import logging
from typing import NamedTuple

from meshformer.backends.xla import internals
from meshformer.backends.xla.attention import trial
from meshformer.backends.xla.attention.base import Kernel
from meshformer.backends.xla.attention.cudnn import OLDEST_VERSION, Cudnn, CudnnWithMask
from meshformer.backends.xla.attention.cudnn_offsets import CudnnByOffsets
from meshformer.backends.xla.attention.splash import Splash
from meshformer.backends.xla.runtime import jax
from meshformer.program.attention import Block

log = logging.getLogger(__name__)


class KernelChoice(NamedTuple):
    """A chosen kernel and the block to pass to it, without `segments` if no row is packed."""

    kernel: Kernel
    block: Block


class Chooser:
    """Chooses attention kernels, and tests each one on `device` first.

    Without a device, as when compiling for a topology, the kernels are not tested.
    """

    def __init__(
        self, platform: str, device: jax.Device | None = None, deterministic: bool = False
    ) -> None:
        self._platform, self._device, self._deterministic = platform, device, deterministic
        self._logged: set[str] = set()

    def _candidates(self, block: Block, segments: int | None) -> list[Kernel]:
        if block.kernel == "splash":
            return [Splash(interpret=self._platform != "tpu")]
        mocked = self._device is None
        with_mask = CudnnWithMask(is_mocked=mocked)
        if not block.segments:
            return [Cudnn(is_mocked=mocked), with_mask]
        if not segments:
            return [with_mask]
        return [CudnnByOffsets(CudnnByOffsets.tiers_for(segments), is_mocked=mocked), with_mask]

    def __call__(self, block: Block, segments: int | None) -> KernelChoice | None:
        """Returns the kernel for a block, or None if it must use the unfused attention.

        `segments` is the result of `count_segments` for the batch.
        """
        segments = segments if block.counted else None
        if segments == 1:
            block = block._replace(segments=False)
        reason = f"no fused kernel does {block.unfit}" if block.unfit else self._outdated(block)
        for kernel in [] if reason else self._candidates(block, segments):
            if refusal := kernel.refusal(block):
                reason = f"{kernel} does not do {refusal}"
            elif failure := self._failure(kernel, block):
                reason = f"{kernel} failed its trial"
                self._log_once(
                    f"{kernel} is left out, since it fails here: {failure}", logging.WARNING
                )
            else:
                self._log_once(f"Attention runs as {kernel}.")
                return KernelChoice(kernel, block)
        self._log_once(f"Attention runs unfused where {reason}.")
        return None

    def _outdated(self, block: Block) -> str | None:
        """Why the cuDNN that JAX has loaded is too old for this block, if it is."""
        uses_cudnn = self._device and self._platform == "gpu" and block.kernel == "cudnn"
        version = internals.cuda_library_version("cudnn") if uses_cudnn else None
        if not version or version >= OLDEST_VERSION:
            return None
        found, oldest = (f"{major}.{minor}" for major, minor in (version, OLDEST_VERSION))
        self._log_once(
            f"cuDNN {found} is left out, since its attention can give NaNs. For fused attention, "
            f"run `pip install 'nvidia-cudnn-cu13>={oldest}'`, with cu12 for CUDA 12.",
            logging.WARNING,
        )
        return f"cuDNN is older than {oldest}"

    def _failure(self, kernel: Kernel, block: Block) -> str | None:
        kernel, count = kernel.for_trial()
        return self._device and trial.failure(
            kernel, block, count if block.segments else 1, self._device, self._deterministic
        )

    def _log_once(self, message: str, level: int = logging.INFO) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, message)
