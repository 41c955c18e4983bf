"""A training step against PyTorch, JAX and the machine's limit: python -m benchmarks.training."""

import argparse
import math
import statistics

from benchmarks.contest import Contestant, milliseconds, print_table, race, ratio, started
from benchmarks.workloads import BOTH_WAYS, DATA_PARALLEL, MODEL_PARALLEL, PRODUCT_SIZE, WORKLOADS

LIMIT_FLOPS = 2 * PRODUCT_SIZE**3
XLA = "mesh_shape=,mesh_impl=xla"
# Our layouts for each workload. Everything is compared with the first.
LAYOUTS = {
    "small": [DATA_PARALLEL, MODEL_PARALLEL, BOTH_WAYS, f"{DATA_PARALLEL},mesh_impl=xla", XLA],
    "translation": [DATA_PARALLEL, XLA],
    "wide": [MODEL_PARALLEL, DATA_PARALLEL, XLA],
    "long": [MODEL_PARALLEL, XLA],
}
PEERS = {
    "PyTorch eager": ("pytorch", {}),
    "torch.compile": ("pytorch", {"compiled": True}),
    "JAX": ("jax_jit", {}),
}


def _require_same_losses(contestants: dict[str, Contestant]) -> None:
    """From the same weights, over the first steps, so that gradients and updates count too."""
    (_, ours), *others = contestants.items()
    for name, other in others:
        losses = [[turn["result"] for turn in c.warm_up] for c in (ours, other)]
        if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(*losses, strict=True)):
            raise SystemExit(f"{name} gives the losses {losses[1]}, and meshformer {losses[0]}")


def _field(workload: str, allocators: list[bool], **changes) -> dict[str, Contestant]:
    field = {
        f"meshformer `{layout}`": Contestant("ours", workload=workload, hparams=layout, **changes)
        for layout in LAYOUTS[workload]
    }
    for name, (module, options) in PEERS.items():
        for tuned in allocators:
            contestant = Contestant(module, tuned, workload=workload, **options, **changes)
            field[f"{name}, tuned" if tuned else name] = contestant
    return field


def compare(workload: str, rounds: int, allocators: list[bool]) -> None:
    model, field, limit = (
        WORKLOADS[workload],
        _field(workload, allocators),
        Contestant("limit", True),
    )
    if model.dropout:
        # Each draws its own masks, so the losses are compared without dropout.
        with started(plain := _field(workload, [True], dropout=0.0)):
            _require_same_losses(plain)
    with started(field | {"limit": limit}):
        if not model.dropout:
            _require_same_losses(field)
        seconds = race(field | {"limit": limit}, rounds)
        megabytes = {name: contestant.peak_megabytes for name, contestant in field.items()}
    ours = seconds[next(iter(field))]
    print_table(
        [workload, "ms", "Time ÷ the first row's", "Share of the limit", "Peak MB"],
        [
            [
                name,
                milliseconds(seconds[name]),
                ratio(seconds[name], ours),
                ratio(seconds["limit"], seconds[name], model.flops / LIMIT_FLOPS),
                f"{megabytes[name]:.0f}",
            ]
            for name in field
        ],
    )
    print(f"The limit: {LIMIT_FLOPS / statistics.median(seconds['limit']) / 1e9:.0f} GFLOP/s\n")


def products(rounds: int) -> None:
    """On some CPUs PyTorch's products are slow, which then explains much of its steps' ratios."""
    field = {"TensorFlow": Contestant("limit", True), "PyTorch": Contestant("limit_pytorch", True)}
    with started(field):
        seconds = race(field, rounds)
    rows = [
        [name, f"{LIMIT_FLOPS / statistics.median(x) / 1e9:.0f}", ratio(x, seconds["TensorFlow"])]
        for name, x in seconds.items()
    ]
    print_table(["One large product", "GFLOP/s", "Time ÷ TensorFlow's"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--tuned_only", action="store_true", help="leave out the untuned peers")
    flags = parser.parse_args()
    products(flags.rounds)
    for workload in flags.workloads:
        compare(workload, flags.rounds, [True] if flags.tuned_only else [True, False])


if __name__ == "__main__":
    main()
