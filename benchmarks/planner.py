"""How well the planner predicts memory, how well it chooses, and how long it takes. Linux only.

    python -m benchmarks.planner memory
    python -m benchmarks.planner wide long large_batch
    python -m benchmarks.planner scale published

Each model runs in a process of its own. Measured memory is that process's peak, less what it
held after training a tiny model, which is TensorFlow itself.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import meshformer as mf
from benchmarks.contest import memory, print_table, race, ratio, stepping

BASE = "mtf_transformer_tiny_lm"
MEMORY_VOCAB_SIZE, CHOICE_VOCAB_SIZE = 2048, 512
MEMORY_MODELS = {
    "Wide, split by heads and d_ff, Adam": (
        "layout=heads:all;d_ff:all;vocab:all,optimizer=Adam,d_model=1024,d_ff=8192,"
        "decoder_replicate_factor=2,batch_size=2,max_length=64"
    ),
    "Large batch, split by batch, Adafactor": (
        "layout=batch:all,d_model=128,d_ff=1024,d_kv=32,num_heads=4,decoder_replicate_factor=2,"
        "batch_size=128,max_length=256"
    ),
    "Deep, stored split, microbatches, recomputed, AdamW": (
        "layout=batch:all,storage_layout=d_model:all,num_microbatches=2,recompute_grads=true,"
        "optimizer=AdamW,d_model=768,d_ff=3072,d_kv=64,num_heads=12,decoder_replicate_factor=6,"
        "batch_size=4,max_length=64"
    ),
}
CHOICE_MODELS = {
    "wide": "d_model=512,d_ff=4096,d_kv=64,num_heads=8,batch_size=2,max_length=32",
    "long": "d_model=64,d_ff=256,d_kv=16,num_heads=4,batch_size=1,max_length=2048",
    "large_batch": "d_model=64,d_ff=256,d_kv=16,num_heads=4,batch_size=256,max_length=32",
}
# One block, and no dropout, keep the compilation of a dozen layouts short.
CHOICE_COMMON = (
    "decoder_layers=[att,drd],position_encoding=rotary,optimizer=Adam,"
    "layer_prepostprocess_dropout=0,attention_dropout=0,relu_dropout=0"
)
LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
LLAMA_3 |= {"max_position_embeddings": 8192}
CONFIGS = {
    f"Llama 3 {name}": LLAMA_3
    | {"hidden_size": 128 * heads, "intermediate_size": 448 * heads}
    | {"num_attention_heads": heads, "num_hidden_layers": blocks}
    for name, heads, blocks in [("8B", 32, 32), ("70B", 64, 80)]
}
_YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
# The published config.json of each, without the keys that only other programs read.
CONFIGS["Qwen3-235B-A22B"] = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
    "rope_scaling": None,
    "sliding_window": None,
    "max_window_layers": 94,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
    "tie_word_embeddings": False,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
}
CONFIGS["gpt-oss-120b"] = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": _YARN | {"rope_type": "yarn", "factor": 32.0, "truncate": False},
    "rms_norm_eps": 1e-5,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "experts_per_token": 4,
    "swiglu_limit": 7.0,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.9,
    "quantization_config": {"quant_method": "mxfp4"},
    "tie_word_embeddings": False,
    "pad_token_id": 199999,
    "eos_token_id": 200002,
}
CONFIGS["DeepSeek-V3"] = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": _YARN | {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
# The number of H100s for which each is planned.
DEVICES = {
    "Llama 3 8B": 64,
    "Llama 3 70B": 512,
    "gpt-oss-120b": 128,
    "Qwen3-235B-A22B": 256,
    "DeepSeek-V3": 2048,
}
LLAMA_2_7B = "d_ff=11008,num_memory_heads=0,max_length=4096"
# Who, their share of peak, and our nearest run: the hardware, the set, its ids and overrides.
PUBLISHED = [
    ("torchtitan", "58%", "a100", "8b", 128256, "batch_size=64,num_microbatches=1"),
    ("torchtitan", "52%", "a100", "70b", 128256, "mesh_shape=batch:64,batch_size=64"),
    ("torchtitan", "33 to 39%", "h100", "8b", 128256, ""),
    ("Megatron", "41 to 48%", "h100", "70b", 128256, ""),
    (
        "MaxText",
        "about 50%",
        "h100",
        "8b",
        32000,
        f"{LLAMA_2_7B},mesh_shape=batch:8,batch_size=16,num_microbatches=1",
    ),
]


def hparams_of(overrides: str, vocab_size: int) -> mf.HParams:
    problem = mf.ProblemHParams({"targets": vocab_size})
    return mf.get_hparams(BASE, "mesh_shape=all:2").parse(overrides).update(problem_hparams=problem)


def batch_of(hparams: mf.HParams) -> dict[str, np.ndarray]:
    size, shape = hparams.problem_hparams.vocab_size["targets"], hparams.batch_size
    return {"targets": np.random.default_rng(0).integers(2, size, (shape, hparams.max_length))}


def train(hparams: mf.HParams, steps: int) -> mf.Trainer:
    trainer, batch = mf.Trainer(hparams), batch_of(hparams)
    for _ in range(steps):
        trainer.train_on_batch(batch)
    return trainer


def memory_row(name: str) -> list:
    from meshformer import planning

    tiny = "layout=batch:all,batch_size=2,max_length=64,decoder_layers=[drd]"
    train(hparams_of(tiny, CHOICE_VOCAB_SIZE), steps=1)
    hparams, before = hparams_of(MEMORY_MODELS[name], MEMORY_VOCAB_SIZE), memory("VmRSS")
    train(hparams, steps=2)
    measured = 2**20 * (memory() - before)
    plan = planning.make_plan(hparams, mf.MtfTransformer, planning.profile("cpu", 2))
    planned = plan.mesh.size * plan.memory.peak
    error = planned / measured - 1
    return [name, f"{planned / 1e9:.2f} GB", f"{measured / 1e9:.2f} GB", f"{error:+.0%}"]


def choice_row(name: str, rounds: int, overrides: str) -> list:
    """All legal layouts take their steps in turn."""
    from meshformer import planning

    hparams = hparams_of(f"{CHOICE_MODELS[name]},{CHOICE_COMMON}", CHOICE_VOCAB_SIZE)
    hparams.parse(overrides)
    chosen = mf.Trainer(hparams.copy().update(layout="auto")).hparams.layout
    layouts, batch = planning.legal_layouts(hparams, mf.MtfTransformer), batch_of(hparams)
    steps = {x: stepping(mf.Trainer(hparams.copy().update(layout=x)), batch) for x in layouts}
    times = race(steps, rounds)
    best, *_, worst = sorted(times, key=lambda layout: statistics.median(times[layout]))
    ratios = (ratio(times[layout], times[best]) for layout in (chosen, worst))
    return [name, len(layouts), f"`{chosen}`", f"`{best}`", *ratios]


def published_row(who: str, share: str, hardware: str, size: str, ids: int, overrides: str) -> list:
    """They count PaLM's FLOPs: six a weight and token, and every score of attention."""
    from meshformer import planning

    hparams = mf.get_hparams(f"meshformer_llama_{size}", overrides)
    hparams.problem_hparams = mf.ProblemHParams({"targets": ids})
    plan = planning.make_plan(hparams, mf.MtfTransformer, planning.profile(hardware, 64))
    blocks, rate = hparams.decoder_layers.count("att"), plan.tokens_per_second / plan.mesh.size
    flops = 6 * (plan.parameters - ids * hparams.d_model)
    flops += 12 * blocks * hparams.num_heads * hparams.d_kv * hparams.max_length
    run = f"{plan.parameters / 1e9:.0f}B on {plan.mesh.size} × {hardware}"
    run += " (too large)" * bool(plan.missing)
    return [
        run,
        f"{rate:,.0f}",
        f"{rate * flops / plan.hardware.half_flops:.0%}",
        f"{who}: {share}",
    ]


def scale_row(name: str, devices: int) -> list:
    """The whole command, with its start-up."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
        flags = [f"--warm_start_from={folder}", f"--devices={devices}", "--hardware=h100"]
        start, command = time.perf_counter(), [sys.executable, "-m", "meshformer", "plan", *flags]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    seconds, peak = time.perf_counter() - start, 1024 * usage.ru_maxrss
    return [f"{name} on {devices} H100s", f"{seconds:.0f} s", f"{peak / 1e9:.2f} GB"]


def alone(function, *arguments) -> list:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    known = ["memory", *CHOICE_MODELS, "scale", "published"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(known)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=7, help="Timed steps of each layout.")
    parser.add_argument("--hparams", default="", help="Overrides for the timed models.")
    flags = parser.parse_args()
    parts = flags.parts or known
    if unknown := set(parts) - set(known):
        parser.error(f"unknown part {min(unknown)}")

    if "memory" in parts:
        rows = (alone(memory_row, name) for name in MEMORY_MODELS)
        print_table(["Model on two devices", "Planned", "Measured", "Error"], rows)
    if names := [name for name in CHOICE_MODELS if name in parts]:
        rows = (alone(choice_row, name, flags.rounds, flags.hparams) for name in names)
        print_table(
            ["Model", "Layouts", "Chosen", "Fastest", "Chosen ÷ fastest", "Slowest ÷ fastest"], rows
        )
    if "scale" in parts:
        rows = (scale_row(*case) for case in DEVICES.items())
        print_table(["Search", "Time", "Peak memory"], rows)
    if "published" in parts:
        rows = (published_row(*case) for case in PUBLISHED)
        print_table(["Run", "Planned tokens/s a device", "Planned share", "Published"], rows)


if __name__ == "__main__":
    main()
