"""Reports a run's metrics to Weights & Biases or MLflow, for --report_to."""

from meshformer.training.trackers.callback import (
    ReportTo,
    Tracking,
    trackers_for,
    tracking_evaluations,
)

__all__ = ["ReportTo", "Tracking", "trackers_for", "tracking_evaluations"]
