"""Runs the commands of docs/fine-tuning.md on real models, and asks transformers about the results.

python -m benchmarks.fine_tuning [--multi30k FOLDER]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import meshformer as mf

ROOT = Path(__file__).parent.parent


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

    talks = [json.loads(x)["messages"] for x in (ROOT / "examples/chat.jsonl").open()]
    run_block(folder, "runs/chat", talks[0][0]["content"])
    run_block(folder, "--format=peft")
    trainer = mf.load(folder / "runs/chat", weights_only=True)
    ours = [trainer.chat(talk[:1]) for talk in talks]
    learned = sum(text == talk[1]["content"] for text, talk in zip(ours, talks, strict=True))
    print(f"Answers learned: {learned} of {len(talks)}")
    agrees, kinds = True, [transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM]
    for kind, export in zip(kinds, ["out/chat", "out/adapter"], strict=True):
        model = kind.from_pretrained(folder / export, dtype=torch.float32)
        tokenizer, same = transformers.AutoTokenizer.from_pretrained(folder / export), 0
        for text, talk in zip(ours, talks, strict=True):
            ids = tokenizer.apply_chat_template(
                talk[:1], add_generation_prompt=True, return_tensors="pt"
            )
            new = model.generate(**ids, max_new_tokens=50)[0, ids["input_ids"].shape[1] :]
            same += tokenizer.decode(new, skip_special_tokens=True) == text
        print(f"The same from {export} in transformers: {same} of {len(talks)}")
        agrees &= same == len(talks)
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multi30k", type=Path, help="Has train.en and val.en, for BERT.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).joinpath("examples").symlink_to(ROOT.absolute() / "examples")
        results = [chat(folder), not flags.multi30k or classifier(folder, flags.multi30k)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
