"""Runs the commands of docs/fine-tuning.md on real models, and asks transformers about the results.

python -m benchmarks.fine_tuning [--multi30k FOLDER]
python -m benchmarks.fine_tuning --multi30k FOLDER --gsm8k FILE --sweep [PATTERN]

The second form repeats that page's measurement of the defaults instead.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import meshformer as mf
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.config.groups import ScheduleConfig
from meshformer.config.options import Origin
from meshformer.config.run_config import RunConfig
from meshformer.runs.batches import evaluation_batches
from meshformer.runs.setup import PendingRun, set_up
from meshformer.training.restoring import Purpose

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# examples/orders.py has none of these items, and none of these ways to ask.
NEW_ORDERS = {
    "Could I get three large lemonades?": {"item": "lemonade", "size": "large", "count": 3},
    "For me, a small cappuccino.": {"item": "cappuccino", "size": "small", "count": 1},
    "Send up eight medium donuts.": {"item": "donut", "size": "medium", "count": 8},
    "Two small sandwiches would be great.": {"item": "sandwich", "size": "small", "count": 2},
}
# A step of one short row, so that a CPU can afford many runs.
COMMON = "mesh_impl=xla,batch_size=1,max_length=256"
CONSTANT = "learning_rate_schedule=constant"
# The decay begins where the warm-up ends.
LINEAR = "learning_rate_decay_steps=27"
# The part of the training data, the steps and the hparams of each run.
SWEEP = [
    ("all", 0, "lora_rank=8"),
    ("all", 30, "lora_rank=8"),
    ("all", 30, f"lora_rank=8,learning_rate=1e-3,{CONSTANT}"),
    *(("all", 30, f"lora_rank=8,learning_rate={x},{LINEAR}") for x in ("3e-4", "1e-3", "3e-3")),
    ("third", 10, "lora_rank=8,learning_rate=1e-3,learning_rate_decay_steps=9"),
    ("third", 30, f"lora_rank=8,learning_rate=1e-3,{LINEAR}"),
    ("all", 30, f"lora_rank=8,learning_rate=1e-3,{LINEAR},lora_targets=[q_proj,v_proj]"),
    ("all", 30, f"lora_rank=8,learning_rate=1e-4,{CONSTANT},lora_targets=[],lora_alpha=8"),
    *(("all", 30, f"learning_rate={x}") for x in ("4e-5", "6.9e-5", "1.4e-4", "4e-4")),
]


def run_block(folder: Path, word: str, typed: str = "") -> str:
    """The first block of commands in the page that has this word. Gives its output."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL)
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    command = ["bash", "-ec", next(block for block in blocks if word in block)]
    options = {"cwd": folder, "env": os.environ | path, "input": typed, "stdout": subprocess.PIPE}
    return subprocess.run(command, text=True, check=True, **options).stdout


def chat(folder: Path) -> bool:
    import peft
    import torch
    import transformers

    run_block(folder, "orders.jsonl")
    run_block(folder, "--format=peft")
    trainer = mf.load(folder / "runs/orders", weights_only=True)
    questions = [[{"role": "user", "content": x}] for x in NEW_ORDERS]
    ours = list(map(trainer.chat, questions))
    right = sum(x == json.dumps(y) for x, y in zip(ours, NEW_ORDERS.values(), strict=True))
    print(f"New orders that are answered exactly: {right} of {len(ours)}")
    agrees, kinds = True, [transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM]
    for kind, export in zip(kinds, ["out/orders", "out/orders-lora"], strict=True):
        model = kind.from_pretrained(folder / export, dtype=torch.float32)
        tokenizer, same = transformers.AutoTokenizer.from_pretrained(folder / export), 0
        for text, question in zip(ours, questions, strict=True):
            ids = tokenizer.apply_chat_template(
                question, add_generation_prompt=True, return_tensors="pt"
            )
            new = model.generate(**ids, max_new_tokens=50)[0, ids["input_ids"].shape[1] :]
            same += tokenizer.decode(new, skip_special_tokens=True) == text
        print(f"The same from {export} in transformers: {same} of {len(ours)}")
        agrees &= same == len(ours)
    return agrees


def classifier(folder: Path, multi30k: Path) -> bool:
    import transformers

    for name in ("train.en", "val.en"):
        (folder / name).symlink_to((multi30k / name).absolute())
    print(run_block(folder, "--label_column"))
    mf.export(folder / "runs/order", folder / "out/order", format="huggingface")
    texts = ["a dog runs across the field", "across dog the a field runs"]
    ours = mf.load(folder / "runs/order", weights_only=True).classify(texts)
    theirs = transformers.pipeline("text-classification", str(folder / "out/order"))(texts)
    print(f"classify: {ours}\ntransformers: {theirs}")
    return all(
        a["label"] == b["label"] and abs(a["score"] - b["score"]) < 1e-5
        for a, b in zip(ours, theirs, strict=True)
    )


def write_data(folder: Path, gsm8k: Path, multi30k: Path) -> None:
    """Writes about 30 rows of each data set, a third of them, and other examples to evaluate on."""
    problems = map(json.loads, gsm8k.read_text().splitlines()[:300])
    sides = {"user": "question", "assistant": "answer"}
    solved = [
        {"messages": [{"role": role, "content": x[key]} for role, key in sides.items()]}
        for x in problems
    ]

    def translated(split: str) -> list[dict[str, str]]:
        texts = ((multi30k / f"{split}.{x}").read_text().splitlines() for x in ("en", "de"))
        pairs = zip(*texts, strict=True)
        return [{"prompt": f"English: {x}\nGerman:", "completion": f" {y}"} for x, y in pairs]

    files = {"gsm8k_all": solved[:32], "gsm8k_third": solved[:11], "gsm8k_eval": solved[-12:]}
    train, held_out = translated("train"), translated("val")
    files |= {"multi30k_all": train[:160], "multi30k_third": train[:52]}
    for name, records in (files | {"multi30k_eval": held_out[:48]}).items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))


def sweep(folder: Path, pattern: str) -> None:
    """Prints each run's evaluation loss. Runs of one architecture share their compiled step."""
    trainer = None
    for (part, steps, hparams), data in itertools.product(SWEEP, ["gsm8k", "multi30k"]):
        if not re.search(pattern, name := f"{data} {part} {steps} steps {hparams}"):
            continue
        flags = {"warm_start_from": MODEL, "train_steps": steps, "hparams": f"{COMMON},{hparams}"}
        flags["train_data"] = folder / f"{data}_{part}.jsonl"
        flags["eval_data"] = folder / f"{data}_eval.jsonl"
        setup = set_up(pending := PendingRun(RunConfig.of(flags), RunFolder(folder / "run")))
        resolved = setup.run.settings.hparams
        if not trainer or trainer.hparams.fixed_values() != resolved.fixed_values():
            trainer = mf.Trainer(resolved, vocabulary=setup.data.vocabulary)
        trainer.hparams.assign(Origin.DERIVED, **resolved[ScheduleConfig].values())
        assert pending.source
        pending.source.restore(trainer, Purpose.NEW_RUN)
        batches = setup.training_batches()
        for step in range(steps):
            trainer.train_on_batch(batches.get(step, trainer.model.local_rows()))
        (held_out,) = evaluation_batches(setup.data.eval, setup.task, None).values()
        print(f"{trainer.evaluate(iter(held_out), verbose=0)['loss']:.3f}  {name}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multi30k", type=Path, help="Has {train,val}.{en,de}.")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl.")
    parser.add_argument("--sweep", nargs="?", const=".", help="Only the runs that match this.")
    flags = parser.parse_args()
    if flags.sweep and not (flags.gsm8k and flags.multi30k):
        parser.error("--sweep needs --gsm8k and --multi30k.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if flags.sweep:
            write_data(folder, flags.gsm8k, flags.multi30k)
            sweep(folder, flags.sweep)
            return 0
        (folder / "examples").symlink_to(ROOT.absolute() / "examples")
        results = [chat(folder), not flags.multi30k or classifier(folder, flags.multi30k)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
