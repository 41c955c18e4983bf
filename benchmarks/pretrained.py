"""Real models against transformers, and a short fine-tuning. Nothing here is timed.

python -m benchmarks.pretrained [--models NAME ...] [--pairs TRAIN.en TRAIN.de EVAL.en EVAL.de]
"""

import argparse
import gc
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import meshformer as mf

# Each model, and a number of devices that divides its heads.
MODELS = {
    "distilbert/distilgpt2": 2,
    "HuggingFaceTB/SmolLM2-135M": 3,
    "google-t5/t5-small": 2,
    "google/flan-t5-small": 2,
}
ENCODERS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
]
INPUT = "translate English to German: The old bridge was closed after the storm."
TARGET = "Die alte Brücke wurde nach dem Sturm gesperrt."
PROMPT = "The old bridge was closed after the storm, because"
NEW_TOKENS = 16
TOLERANCE = 1e-5
TRAINING_PAIRS, EVALUATION_PAIRS, STEPS = 2000, 100, 20


def judged(name: str) -> tuple[dict[str, np.ndarray], np.ndarray, str]:
    """A batch, transformers' logits for it, and its greedy text."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    tokenizer, translates = (
        transformers.AutoTokenizer.from_pretrained(name),
        config.is_encoder_decoder,
    )
    kind = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    targets = tokenizer.encode(TARGET if translates else PROMPT)
    batch = {"targets": np.array([targets])}
    with torch.no_grad():
        if translates:
            given = torch.tensor([tokenizer.encode(INPUT)])
            batch["inputs"] = given.numpy()
            logits = model(given, labels=torch.tensor([targets])).logits
        else:
            given = torch.tensor([targets])
            logits = model(torch.tensor([[config.bos_token_id, *targets[:-1]]])).logits
        mask = torch.ones_like(given)
        ids = model.generate(given, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)
    new = ids[0, 1 if translates else given.shape[1] :]
    text = tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return batch, logits.numpy(), text


def compare(name: str) -> bool:
    batch, expected, text = judged(name)
    split = f"mesh_shape=all:{MODELS[name]},layout=heads:all;d_ff:all;vocab:all"
    cells, agrees = [], True
    for mesh in ("mesh_shape=", split):
        trainer = mf.load(name, f"batch_size=1,max_length=32,{mesh}")
        difference = np.abs(trainer.predict(batch, verbose=0) - expected).max()
        difference /= np.abs(expected).max()
        same = text == trainer.generate(
            INPUT if "inputs" in batch else PROMPT, max_new_tokens=NEW_TOKENS
        )
        cells += [f"{difference:.1e}", "same" if same else "DIFFERS"]
        agrees &= same and difference <= TOLERANCE
        del trainer
        gc.collect()
    print(f"| {name} | {' | '.join(cells)} | {MODELS[name]} |", flush=True)
    return agrees


def compare_encoder(name: str) -> bool:
    """Masked-word logits, and the normalised mean that sentence-transformers' models publish."""
    import torch
    import transformers

    texts, has_head = [PROMPT, "A dog runs."], "sentence" not in name
    kind = transformers.AutoModelForMaskedLM if has_head else transformers.AutoModel
    # On some CPUs, transformers' BERT in float32 is itself 1e-5 from the exact logits.
    model = kind.from_pretrained(name, dtype=torch.float64).eval().requires_grad_(False)
    given = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    outputs, mask = model(**given, output_hidden_states=True), given["attention_mask"]
    vectors = torch.nn.functional.normalize((outputs.hidden_states[-1] * mask[..., None]).sum(1))
    cells, agrees, real = [], True, mask.numpy() > 0
    for mesh in ("mesh_shape=", "mesh_shape=all:2,layout=heads:all;d_ff:all;vocab:all"):
        trainer = mf.load(name, f"batch_size=2,max_length=32,{mesh}")
        pairs = [(trainer.embed(texts, normalize=True), vectors.numpy())]
        if has_head:
            logits = trainer.predict({"inputs": given["input_ids"].numpy()}, verbose=0)
            pairs.append((logits[real], outputs.logits.numpy()[real]))
        differences = [np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs]
        cells += [f"{x:.1e}" for x in differences] + ["no head"] * (not has_head)
        agrees &= max(differences) <= TOLERANCE
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return agrees


def write_pairs(path: Path, inputs: Path, targets: Path, count: int) -> None:
    with inputs.open(encoding="utf-8") as first, targets.open(encoding="utf-8") as second:
        pairs = itertools.islice(zip(first, second, strict=True), count)
        lines = ("\t".join(" ".join(side.split()) for side in pair) + "\n" for pair in pairs)
        path.write_text("".join(lines), "utf-8")


def command(*arguments: str) -> Any:
    program = [sys.executable, "-m", "meshformer", *arguments, "--json"]
    return json.loads(subprocess.run(program, check=True, stdout=subprocess.PIPE).stdout)


def fine_tune(files: list[Path]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        write_pairs(train := Path(scratch, "train.tsv"), *files[:2], TRAINING_PAIRS)
        write_pairs(held_out := Path(scratch, "eval.tsv"), *files[2:], EVALUATION_PAIRS)
        name, run = "google-t5/t5-small", Path(scratch, "run")
        common = [
            f"--eval_data={held_out}",
            f"--data_dir={scratch}",
            "--hparams=mesh_shape=all:2,layout=heads:all;d_ff:all,max_length=64,batch_size=4",
        ]
        losses = {0: command("eval", f"--output_dir={name}", *common)["loss"]}
        command(
            "train",
            f"--warm_start_from={name}",
            f"--train_data={train}",
            f"--output_dir={run}",
            f"--train_steps={STEPS}",
            "--hparams=learning_rate=1e-4,learning_rate_schedule=constant",
            f"--local_eval_frequency={STEPS // 2}",
            *common,
        )
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        losses |= {x["step"]: x["loss"] for x in records if x["split"] == "eval"}
    print("\n| Step | Evaluation loss |\n|---|---|")
    print("\n".join(f"| {step} | {loss:.3f} |" for step, loss in losses.items()))
    return losses[STEPS] < losses[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="*", choices=[*MODELS, *ENCODERS], default=[*MODELS, *ENCODERS]
    )
    parser.add_argument(
        "--pairs", nargs=4, type=Path, help="Aligned files to fine-tune t5-small on."
    )
    flags = parser.parse_args()
    print("| Model | Logits, unsplit | Greedy text | Logits, split | Greedy text | Devices |")
    print("|---|---|---|---|---|---|")
    results = [compare(name) for name in flags.models if name in MODELS]
    print(
        "\n| Model | Vectors, unsplit | Logits | Vectors, split | Logits |\n|---|---|---|---|---|"
    )
    results += [compare_encoder(name) for name in flags.models if name in ENCODERS]
    if flags.pairs:
        results.append(fine_tune(flags.pairs))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
