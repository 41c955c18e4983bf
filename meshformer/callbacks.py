"""The built-in callbacks, as `mf.callbacks`."""

from meshformer.training.callbacks import Callback, EarlyStopping, History, ModelCheckpoint
from meshformer.training.reporting import MetricsLog, Profiler, TensorBoard
from meshformer.training.trackers import ReportTo

__all__ = [
    "Callback",
    "EarlyStopping",
    "History",
    "MetricsLog",
    "ModelCheckpoint",
    "Profiler",
    "ReportTo",
    "TensorBoard",
]
