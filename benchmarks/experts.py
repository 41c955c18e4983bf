"""What more experts cost at the same work for each token: python -m benchmarks.experts.

An update touches every expert's weights. SGD's is the cheapest, so its rows show the layer itself.
"""

import numpy as np

import meshformer as mf
from benchmarks.contest import milliseconds, print_table, race, ratio, stepping

VOCAB_SIZE = 256
MODEL = (
    "mesh_shape=all:2,layout=batch:all;experts:all,max_length=256,"
    "decoder_layers=[att,moe,att,moe],moe_hidden_size=512,clip_grad_norm=0"
)
DROPLESS = "moe_dropless=true,moe_top_k=2,batch_size=64,optimizer=AdamW"
# With the numbers of experts that are compared.
CASES = {
    "batch_size=16,optimizer=SGD": (4, 32),
    "batch_size=16,optimizer=AdamW": (4, 32),
    DROPLESS: (8, 64),
    f"{DROPLESS},mesh_impl=xla": (8, 64),
}


def step(overrides: str, experts: int):
    hparams = mf.get_hparams("meshformer_moe_tiny", f"{MODEL},moe_num_experts={experts}")
    hparams.parse(overrides)
    ids = np.random.default_rng(0).integers(2, VOCAB_SIZE, (hparams.batch_size, hparams.max_length))
    return stepping(mf.Trainer(hparams, VOCAB_SIZE), {"targets": ids})


def main() -> None:
    rows = []
    for overrides, counts in CASES.items():
        few, many = race({count: step(overrides, count) for count in counts}, 9).values()
        rows.append([f"`{overrides}`", *counts, *map(milliseconds, (few, many)), ratio(many, few)])
    print_table(["", "Few", "Many", "ms of few", "ms of many", "Many ÷ few"], rows)


if __name__ == "__main__":
    main()
