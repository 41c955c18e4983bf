"""Greedy decoding of Small against transformers: python -m benchmarks.decoding."""

import statistics

from benchmarks.contest import Contestant, print_table, race, ratio, started
from benchmarks.workloads import DATA_PARALLEL, MODEL_PARALLEL

TOKENS, ROUNDS = 100, 7


def _timed(field: dict[str, Contestant], shapes: list[list[int]]) -> list[list[float]]:
    with started(field):
        for (name, contestant), shape in zip(field.items(), shapes, strict=True):
            if (made := contestant.warm_up[0]["result"]) != shape:
                raise SystemExit(f"{name} has decoded {made} tokens, and not {shape}")
        return list(race(field, ROUNDS).values())


def against_transformers(rows: int, meshes: list[str]) -> list[list[object]]:
    field = {x: Contestant("our_decoder", rows=rows, tokens=TOKENS, hparams=x) for x in meshes}
    field["transformers"] = Contestant("transformers_decoder", True, rows=rows, tokens=TOKENS)
    seconds = _timed(field, [[rows, TOKENS]] * len(field))
    return [
        [rows, f"`{name}`", f"{1000 * statistics.median(x) / TOKENS:.2f}", ratio(seconds[-1], x)]
        for name, x in zip(field, seconds, strict=True)
    ]


def by_length(counts: tuple[int, ...] = (31, 255)) -> list[list[object]]:
    options = {"rows": 1, "hparams": "mesh_shape=", "length": 256}
    field = {f"{n} tokens": Contestant("our_decoder", tokens=n, **options) for n in counts}
    seconds = _timed(field, [[1, n] for n in counts])
    return [[n, ratio(x, seconds[0], counts[0] / n)] for n, x in zip(counts, seconds, strict=True)]


def main() -> None:
    alone, xla = "mesh_shape=", "mesh_shape=,mesh_impl=xla"
    rows = against_transformers(1, [alone, MODEL_PARALLEL, xla, f"{xla},scan_layers=false"])
    rows += against_transformers(32, [alone, DATA_PARALLEL, xla, f"{DATA_PARALLEL},mesh_impl=xla"])
    print_table(["Batch", "", "ms a token", "Speed ÷ transformers'"], rows)
    print_table(["Tokens decoded", "Time a token ÷ the first row's"], by_length())


if __name__ == "__main__":
    main()
