"""Memory of a model that is split among workers, and of one that recomputes. Linux only.

python -m benchmarks.large_model [workers] [recompute]
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contest import Contestant, memory, print_table
from benchmarks.workloads import Workload
from tests.processes import tf_configs

# 302M parameters. The batch is small, so that weights, gradients and Adam's state dominate.
LARGE = Workload(layers=24, batch=4, length=16, d_model=1024, d_ff=4096, heads=16, vocab=1024)
SPLITS = {
    "mesh_shape=": 1,
    "mesh_shape=all:4,layout=vocab:all;d_ff:all;heads:all": 4,
    "mesh_shape=all:4,layout=batch:all,storage_layout=d_model:all": 4,
}


def _work(action: str, hparams: str, folder: str) -> None:
    """One worker. Prints its peak above the imports."""
    from benchmarks.contestants.ours import trainer_for
    from meshformer import load

    imported = memory("VmRSS")
    trainer = trainer_for(LARGE, hparams) if action == "save" else load(folder, hparams)
    trainer.train_on_batch(LARGE.features())
    if action == "save":
        trainer.save(folder)
    print(memory() - imported)
    trainer.backend.cluster.leave()


def _peak(count: int, *arguments: str) -> float:
    command = [sys.executable, "-m", __spec__.name, "--worker", *arguments]
    workers = [
        subprocess.Popen(command, env=os.environ | config, stdout=subprocess.PIPE)
        for config in tf_configs(["worker"] * count)
    ]
    return max(float(worker.communicate()[0]) for worker in workers)


def workers() -> None:
    peaks = {}
    for hparams, count in SPLITS.items():
        with tempfile.TemporaryDirectory() as name:
            folder = str(Path(name) / "run")
            peaks[hparams] = [_peak(count, action, hparams, folder) for action in ("save", "load")]
    whole = next(iter(peaks.values()))
    print_table(
        ["Mesh", "Initialise, step, save: MB", "Load, step: MB"],
        [
            [
                f"`{name}`",
                *(f"{x:,.0f} ({x / all_:.0%})" for x, all_ in zip(own, whole, strict=True)),
            ]
            for name, own in peaks.items()
        ],
    )


def recompute() -> None:
    """Activations are what a batch of 32 rows takes beyond one of 2."""
    deep, rows = Workload(layers=24, batch=32, length=128, d_model=128, d_ff=512, d_kv=32), []
    for flag in (False, True):
        peaks = []
        for batch in (2, deep.batch):
            options = dataclasses.asdict(deep) | {"batch": batch}
            hparams = f"mesh_shape=,recompute_grads={flag}"
            with Contestant("ours", workload="small", hparams=hparams, **options) as step:
                peaks.append(step.peak_megabytes)
        rows.append([flag, f"{peaks[1]:,.0f}", f"{peaks[1] - peaks[0]:,.0f}"])
    print_table(["`recompute_grads`, 24 blocks", "Peak MB", "Activations, MB"], rows)


def main(parts: list[str]) -> None:
    for part in parts or ["workers", "recompute"]:
        {"workers": workers, "recompute": recompute}[part]()


if __name__ == "__main__":
    _work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main(sys.argv[1:])
