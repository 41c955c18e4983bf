"""A LoRA step of SmolLM2-135M against transformers with peft: its time, memory and losses.

python -m benchmarks.lora [--rounds 10] [--impls simd xla]
"""

import argparse
import tempfile

import numpy as np

from benchmarks.contest import Contestant, milliseconds, print_table, race, ratio, started

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS, LENGTH, RANK, RATE = 4, 128, 8, 1e-4
TARGETS = {"q_proj, v_proj": ["q_proj", "v_proj"], "all-linear": "all-linear"}


def ids() -> np.ndarray:
    """Each row begins with the start id."""
    return np.pad(np.random.default_rng(0).integers(20, 40000, (ROWS, LENGTH)), [(0, 0), (1, 0)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--impls", nargs="+", default=["simd", "xla"])
    parser.add_argument("--targets", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--hparams", default="", help="Overrides for meshformer.")
    flags, rows = parser.parse_args(), []
    for name in flags.targets:
        with tempfile.TemporaryDirectory() as adapter:
            # peft starts first, and saves the adapter from which the others begin.
            contestants = {
                who: Contestant("lora_peft", tuned, adapter=adapter, targets=TARGETS[name])
                for who, tuned in {"peft": False, "peft, tuned": True}.items()
            }
            for impl in flags.impls:
                hparams = f"mesh_impl={impl},{flags.hparams}".rstrip(",")
                contestants[impl] = Contestant("lora_ours", True, adapter=adapter, hparams=hparams)
            with started(contestants):
                later = {n: [x.turn(), x.turn()] for n, x in contestants.items()}
                losses = {
                    n: np.array([turn["result"] for turn in x.warm_up + later[n]])
                    for n, x in contestants.items()
                }
                seconds = race(contestants, flags.rounds)
                rows += [
                    [
                        name,
                        who,
                        milliseconds(seconds[who]),
                        ratio(
                            seconds[who],
                            min(seconds["peft"], seconds["peft, tuned"], key=np.median),
                        ),
                        f"{contestant.peak_megabytes:,.0f}",
                        f"{np.abs(losses[who] / losses['peft'] - 1).max():.0e}",
                    ]
                    for who, contestant in contestants.items()
                ]
    print_table(
        [
            "Adapters",
            "Trainer",
            "ms",
            "Time against the faster peft",
            "Peak MB",
            "Five losses differ by",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
