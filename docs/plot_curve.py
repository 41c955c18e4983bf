"""Plots a run's losses. Needs matplotlib: python docs/plot_curve.py RUN PICTURE"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def main(run: str, picture: str) -> None:
    records = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    figure, axes = pyplot.subplots(figsize=(6.4, 3.2), layout="constrained")
    for split, label, style in [("train", "training batch", "-"), ("eval", "validation", "o-")]:
        points = [
            (record["step"], record["loss"]) for record in records if record["split"] == split
        ]
        axes.plot(*zip(*points, strict=True), style, label=label, markersize=3)
    axes.set(xlabel="step", ylabel="loss, nats a token")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
