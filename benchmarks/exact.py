"""Exact mode's cost, and its hashes on four meshes: python -m benchmarks.exact cost|hashes."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.contest import Contestant, milliseconds, print_table, race, ratio, started
from benchmarks.workloads import DATA_PARALLEL, MODEL_PARALLEL, WORKLOADS

ONE_DEVICE = "mesh_shape=,layout="
FULLY_SHARDED = f"{DATA_PARALLEL},storage_layout=d_model:all"
PIPELINE = "mesh_shape=all:2,layout=layers:all"
STEPS = 2000
# For each run, the mesh of each of its starts and the number of workers.
RUNS = {
    "one device": ([ONE_DEVICE], 1),
    "two workers, data parallel": ([DATA_PARALLEL], 2),
    "tensor parallel, recomputing": ([f"{MODEL_PARALLEL},recompute_grads=true"], 1),
    "resumed three times": (
        [
            "mesh_shape=all:2,layout=length:all",
            PIPELINE,
            FULLY_SHARDED,
            "mesh_shape=a:2;b:2,layout=batch:a;d_model:b,storage_layout=,scan_layers=false",
        ],
        1,
    ),
}


def cost(rounds: int) -> None:
    rows = []
    cases = [(name, ONE_DEVICE) for name in WORKLOADS]
    for workload, mesh in [*cases, ("small", DATA_PARALLEL), ("small", MODEL_PARALLEL)]:
        field = {
            exact: Contestant("ours", workload=workload, hparams=f"{mesh},mesh_impl=xla,{exact=}")
            for exact in (False, True)
        }
        with started(field):
            usual, exact = race(field, rounds).values()
            megabytes = [f"{x.peak_megabytes:.0f}" for x in field.values()]
        first = [f"{x.warm_up[0]['seconds']:.0f}" for x in field.values()]
        times = milliseconds(usual), milliseconds(exact), ratio(exact, usual)
        rows.append([workload, f"`{mesh}`", *times, ", ".join(megabytes), ", ".join(first)])
        print(rows[-1], file=sys.stderr)
    header = ["Float32 ms", "Exact ms", "Ratio", "Peak MB of each", "First step of each, s"]
    print_table(["Workload", "Mesh", *header], rows)


def _command(*arguments: str) -> str:
    command = [sys.executable, "-m", "meshformer", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _trained(folder: Path, name: str, exact: bool, seed: int, more: list[str]) -> list[str]:
    """A run's hash and its validation loss. A run that has ended is not trained again."""
    (meshes, workers), run = RUNS[name], folder / f"{list(RUNS).index(name)}-{exact}-{seed}"
    log = run / "metrics.jsonl"
    records = list(map(json.loads, log.read_text().splitlines())) if log.exists() else []
    for part, mesh in enumerate(meshes, 1):
        last = STEPS * part // len(meshes)
        if any(x["split"] == "eval" and x["step"] == last for x in records):
            continue
        _command(
            "train",
            "--problem=languagemodel_tiny_shakespeare",
            "--hparams_set=meshformer_shakespeare",
            f"--hparams=mesh_impl=xla,{exact=},train_steps={STEPS},{mesh}",
            *(f"--output_dir={run}", f"--random_seed={seed}", f"--workers={workers}"),
            *(f"--train_steps={last}", f"--local_eval_frequency={STEPS}", "--eval_steps=1000"),
            *more,
        )
    records = map(json.loads, log.read_text().splitlines())
    loss = [x["loss"] for x in records if x["split"] == "eval"][-1]
    return [f"`{_command('hash', str(run))[:12]}`", f"{loss:.6f}"]


def hashes(folder: Path, more: list[str]) -> None:
    rows = []
    for name, seed in [*((name, 0) for name in RUNS), ("one device", 1), ("one device", 2)]:
        exact, usual = (_trained(folder, name, x, seed, more) for x in (True, False))
        rows.append([name, seed, *exact, *usual])
    print_table(["Run", "Seed", "Exact hash", "Loss", "Float32 hash", "Loss"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.")
    parser.add_argument("part", nargs="?", choices=["cost", "hashes"], default="cost")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("runs/exact"))
    flags, more = parser.parse_known_args()
    if flags.part == "cost":
        cost(flags.rounds)
    else:
        hashes(flags.folder, more)


if __name__ == "__main__":
    main()
