"""Checkpoints: slices in safetensors files, with an index. docs/checkpoints.md has the format."""

from meshformer.checkpoint.index import DamagedCheckpointError, UnreadableCheckpointError
from meshformer.checkpoint.reader import Checkpoint
from meshformer.checkpoint.store import CheckpointStore
from meshformer.checkpoint.writer import Slice, write_part

__all__ = [
    "Checkpoint",
    "CheckpointStore",
    "DamagedCheckpointError",
    "Slice",
    "UnreadableCheckpointError",
    "write_part",
]
