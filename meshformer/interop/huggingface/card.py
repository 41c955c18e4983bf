"""The model card of an export: a README.md with the hub's metadata."""

import math
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from meshformer.checkpoint.publishing import public_name, public_settings
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.checkpoint.settings import RunSettings
from meshformer.config.groups import (
    FrozenConfig,
    LoraConfig,
    OptimizerConfig,
    PrecisionConfig,
    ScheduleConfig,
    TransformerConfig,
)
from meshformer.config.overrides import value_text
from meshformer.config.registry import TASKS
from meshformer.data.readers.hub import HUB_NAME, split_revision
from meshformer.data.readers.hub_data import Address
from meshformer.data.readers.hub_repository import PREFIX
from meshformer.errors import printable
from meshformer.interop.huggingface.files import ADAPTER_CONFIG, CONFIG_FILE
from meshformer.io.files import read_json
from meshformer.tasks import task_of

CARD_FILE = "README.md"
_TASKS = {
    "language_model": "language modelling",
    "sequence_to_sequence": "sequence to sequence",
    "denoising": "filling in masked tokens",
    "classification": "text classification",
    "dpo": "direct preference optimization (DPO)",
    "reward": "reward modelling",
    "distill": "distillation",
    "grpo": "reinforcement learning with GRPO",
}
# The hub's tag for each head. The hub has none left for encoder-decoder models in general.
_PIPELINES = {
    "CausalLM": "text-generation",
    "ImageTextToText": "image-text-to-text",
    "MaskedLM": "fill-mask",
    "SequenceClassification": "text-classification",
    "": "feature-extraction",
}
# The settings of these groups are shown where they differ from their defaults.
_GROUPS = (OptimizerConfig, ScheduleConfig, LoraConfig, FrozenConfig, PrecisionConfig)
_ALWAYS = ("batch_size", "max_length", "optimizer", "learning_rate_schedule", "random_seed")
_FLAGS = (
    *(
        "hparams_set",
        "epochs",
        "eval_steps",
        "data_weights",
        "train_on",
        "teacher",
        "reward",
        "reward_weights",
    ),
    *("input_column", "target_column", "label_column", "input_template", "target_template"),
    *("vocab", "chat_template", "decode_hparams"),
)


def _fence(text: str, least: int) -> str:
    """A run of more backticks than any in the text, so that the text cannot end the code."""
    return "`" * max([least, *(len(x) + 1 for x in re.findall("`+", text))])


def _code(value: object) -> str:
    """A user's text as inline code, in which neither Markdown nor HTML has any effect."""
    text = " ".join(printable(str(value)).split()) or "''"
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text.strip()}\n{_fence(text, 3)}"


def _yaml(document: Mapping[str, Any]) -> str:
    return str(yaml.safe_dump(dict(document), sort_keys=False, allow_unicode=True, width=2**16))


def _on_hub(model: str | None) -> tuple[str, str | None] | None:
    """A model's name and revision on the hub, or None if it is not known to be there."""
    name = public_name(model or "")
    return split_revision(name) if HUB_NAME.fullmatch(name) else None


def _model_text(model: str) -> str:
    if not (found := _on_hub(model)):
        return f"the local model {_code(public_name(model))}"
    name, revision = found
    link = f"[{_code(name)}](https://huggingface.co/{name})"
    return f"{link} at {_code(revision)}" if revision else link


def _address(data: str) -> Address | None:
    return Address.parse(data) if data.startswith(PREFIX) else None


def own_log(run: RunFolder, step: int) -> list[dict[str, Any]]:
    """A run's metrics.jsonl, without the evaluations on other data than the run had at `step`.

    An evaluator appends to the same file, whatever data it is given.
    """
    records = run.read_metrics()
    if not (records and step in run.checkpoints.steps()):
        return records
    label = run.checkpoints.open(step).state.get("evaluation")
    return [x for x in records if x["split"] != "eval" or x.get("evaluation") == label]


@dataclass(frozen=True)
class ModelCard:
    """Describes the export in `folder`, whose other files are written, under the title `name`.

    `log` has the records that `own_log` gives, and `step` is that of the exported weights.
    """

    folder: Path
    name: str
    settings: RunSettings
    step: int
    log: list[dict[str, Any]]

    def write(self) -> None:
        parts = [f"---\n{_yaml(self._metadata())}---", f"# {_code(self._title)}", self._summary()]
        parts += ["## How to load it", *self._loading()]
        if self.step:
            parts += [
                "## Training",
                self._training(),
                _block("yaml", _yaml(self._shown_settings())),
            ]
            parts += ["## Results", *self._results()]
        text = "\n\n".join(parts) + "\n"
        (self.folder / CARD_FILE).write_text(text, encoding="utf-8", errors="backslashreplace")

    @property
    def _title(self) -> str:
        return public_name(self.name)

    @cached_property
    def _values(self) -> dict[str, Any]:
        return public_settings(self.settings, self.step)

    @cached_property
    def _adapter(self) -> dict[str, Any] | None:
        path = self.folder / ADAPTER_CONFIG
        return read_json(path) if path.exists() else None

    @cached_property
    def _task(self) -> str:
        hparams = self.settings.hparams
        return self._values["task"] or str(TASKS.name_of(type(task_of(hparams))))

    @cached_property
    def _head(self) -> str:
        """The end of the name of the model's Auto class, such as CausalLM."""
        if self._values["class_labels"]:
            return "SequenceClassification"
        config = {} if self._adapter else read_json(self.folder / CONFIG_FILE)
        classes = "".join(config.get("architectures") or [])
        is_bare = re.fullmatch(r"\w+(?<!LMHead)Model", classes)
        if is_bare or (self._adapter or {}).get("task_type") == "FEATURE_EXTRACTION":
            return ""
        if "text_config" in config:
            return "ImageTextToText"
        heads = {"decoder": "CausalLM", "encdec": "Seq2SeqLM", "encoder": "MaskedLM"}
        return heads[self.settings.hparams[TransformerConfig].transformer_type]

    @cached_property
    def _base(self) -> str | None:
        """The model that an adapter is for, or else the pretrained one that training began with."""
        if self._adapter:
            parts = (self._adapter[x] for x in ("base_model_name_or_path", "revision"))
            return "@".join(filter(None, parts)) or None
        return self.settings.pretrained.origin if self.settings.pretrained else None

    def _data(self, flag: str) -> list[str]:
        """The public names of the data of a flag, with any that the run read before it changed."""
        changes = (x for x in self.settings.changes if x.name == f"--{flag}" and x.step < self.step)
        earlier = [public_name(name) for x in changes for name in x.old or ()]
        return list(dict.fromkeys([*earlier, *self._values.get(flag, ())]))

    @cached_property
    def _evaluation_data(self) -> list[str]:
        if given := self._values.get("eval_data"):
            return list(given)
        # A data set's own evaluation split is among the sources, and no flag names it.
        trained = self._values.get("train_data", ())
        addresses = filter(None, map(_address, trained))
        possible = {str(x) for address in addresses for x in address.evaluation_splits()}
        return [name for name in self.settings.sources if name in possible and name not in trained]

    def _data_text(self, data: str) -> str:
        if not (address := _address(data)):
            return f"{_code(data)} (not on the hub)"
        commits = (x.commits.get(address.version) for x in self.settings.sources.values())
        link = f"[{_code(data)}](https://huggingface.co/datasets/{address.name})"
        return f"{link} at {_code(commit)}" if (commit := next(filter(None, commits), "")) else link

    @cached_property
    def _evaluation(self) -> dict[str, float]:
        """The metrics of the exported step over all the evaluation's files and classes."""
        records = [x for x in self.log if (x["split"], x["step"]) == ("eval", self.step)]
        # Names with a slash are of one class or one file.
        return {
            name: round(x, 4)
            for name, x in (records[-1] if records else {}).items()
            if re.fullmatch(r"\w+", name) and name not in ("step", "tokens")
            if isinstance(x, int | float) and math.isfinite(x)
        }

    def _metadata(self) -> dict[str, Any]:
        base, addresses = _on_hub(self._base), map(_address, self._data("train_data"))
        relation = "adapter" if self._adapter else "finetune" if self.step else None
        tags = ["meshformer", "lora" if self._adapter else None]
        tags += [self._task] if self.step and self._task in _TASKS else []
        metadata = {
            "library_name": "peft" if self._adapter else "transformers",
            "pipeline_tag": _PIPELINES.get(self._head),
            "base_model": base and base[0],
            "base_model_relation": base and relation,
            "datasets": list(dict.fromkeys(x.name for x in addresses if x)),
            "tags": list(filter(None, tags)),
            "model-index": self._model_index(),
        }
        return {name: x for name, x in metadata.items() if x}

    def _model_index(self) -> list[dict[str, Any]]:
        """The results in the hub's own form, which needs one of its tasks and data sets."""
        address = _address(self._evaluation_data[0]) if len(self._evaluation_data) == 1 else None
        if not (address and self._evaluation and self._head in _PIPELINES):
            return []
        result = {
            "task": {"type": _PIPELINES[self._head]},
            "dataset": {"type": address.name, "name": str(address).removeprefix(PREFIX)},
            "metrics": [{"type": name, "value": x} for name, x in self._evaluation.items()],
        }
        return [{"name": " ".join(self._title.split()), "results": [result]}]

    def _summary(self) -> str:
        base, start = self._base, self.settings.config.warm_start_from
        if self._adapter:
            subject = f"a LoRA adapter for {_model_text(base) if base else 'a local model'}"
        elif base or start:
            kind = "fine-tuned" if self.step else "converted"
            subject = f"a model that was {kind} from {_model_text(str(base or start))}"
        else:
            # A run that was saved from Python does not record what it began with.
            is_new = self.settings.config.hparams_set
            subject = "a model that was trained from scratch" if is_new else "a model"
        sentences = [f"This is {subject}.", "It was exported by meshformer."]
        if self._values["lora_rank"] and not self._adapter:
            sentences.append("Its LoRA adapters are merged into its weights.")
        if base and start and split_revision(start)[0] != split_revision(base)[0]:
            sentences.append(f"The run that is described here began from {_model_text(start)}.")
        if base:
            sentences.append("The licence of the base model applies to it too.")
        return " ".join(sentences)

    def _loading(self) -> list[str]:
        auto = f"AutoModelFor{self._head}" if self._head else "AutoModel"
        has_tokenizer = (self.folder / "tokenizer.json").exists()
        lines = ["from peft import PeftModel"] if self._adapter else []
        lines += [
            f"from transformers import {auto}{', AutoTokenizer' if has_tokenizer else ''}",
            "",
        ]
        lines += [f"path = {self._title!r}  # This folder, or its name on the hub."]
        lines += ["tokenizer = AutoTokenizer.from_pretrained(path)"] if has_tokenizer else []
        notes = ["meshformer opens it too, with `mf.load(path)`."]
        if not self._adapter:
            lines.append(f"model = {auto}.from_pretrained(path)")
            return [_block("python", "\n".join(lines)), *notes]

        name, revision = _on_hub(self._base) or ("BASE_MODEL", None)
        arguments = [repr(name), *([f"revision={revision!r}"] if revision else [])]
        if labels := self.settings.hparams.built_in_values()["class_labels"]:
            arguments += [f"id2label={dict(enumerate(labels))!r}"]
            arguments += [f"problem_type={self._values['problem_type']!r}"]
            arguments += ["ignore_mismatched_sizes=True"]
            if has_tokenizer and self._values["transformer_type"] == "decoder":
                arguments += ["pad_token_id=tokenizer.pad_token_id"]
        listed = textwrap.indent("".join(f"{x},\n" for x in arguments), "    ")
        lines += [f"base = {auto}.from_pretrained(\n{listed})"]
        lines += ["model = PeftModel.from_pretrained(base, path)"]
        if not _on_hub(self._base):
            notes.insert(0, "In place of `BASE_MODEL`, give the base model's folder.")
        if self._values["frozen_dtype"] == "nf4":
            notes.append("It was trained on a base model with 4-bit NF4 weights.")
        return [_block("python", "\n".join(lines)), " ".join(notes)]

    def _training(self) -> str:
        problem = self._values.get("problem")
        data = [f"the problem {_code(problem)}"] if problem else []
        data += map(self._data_text, self._data("train_data") + self._data("train_targets"))
        evaluation = ", ".join(map(self._data_text, self._evaluation_data))
        default = "that of the problem" if problem else "held out from the training data"
        facts = {
            "Task": _TASKS.get(self._task) or _code(self._task),
            "Steps": f"{self.step:,}",
            "Training data": ", ".join(data) or "given from Python, and not recorded",
            "Evaluation data": evaluation or (default if data else ""),
        }
        lines = [f"- {name}: {text}" for name, text in facts.items() if text]
        shown = self._shown_settings().keys() - {"train_steps"}
        for x in self.settings.changes:
            if x.step < self.step and x.name in shown and isinstance(x.old, int | float):
                lines.append(f"- Up to step {x.step:,}, {_code(x.name)} was {value_text(x.old)}.")
        return "\n".join(lines)

    def _shown_settings(self) -> dict[str, Any]:
        """The settings that someone needs to judge the run or to repeat it."""
        values, defaults = (
            self._values,
            {n: x.default for g in _GROUPS for n, x in g.declared.items()},
        )
        names = [*_ALWAYS, *(n for n, x in defaults.items() if values[n] != x)]
        if values["learning_rate_is_peak"]:
            names = [x for x in names if x != "learning_rate_constant"] + ["learning_rate"]
        names += [x for x in values if x.startswith(f"{self._task}_")]
        names += ["class_labels"] if values["class_labels"] else []
        names += [*self.settings.config.hparams, *_FLAGS]
        return {x: values[x] for x in names if x in values and x != "learning_rate_is_peak"}

    def _results(self) -> list[str]:
        parts = ["This step was not evaluated."]
        if self._evaluation:
            rows = (f"| `{name}` | {x:g} |" for name, x in self._evaluation.items())
            table = "\n".join(["| Metric | Value |", "|---|---|", *rows])
            source = f"These figures are from the run's own evaluation at step {self.step:,}."
            if self._values.get("train_data") or self._values.get("problem"):
                source += " It reads at most `eval_steps` batches, by default 100."
            parts = [source, table]
        trained = [x for x in self.log if x["split"] == "train" and x["step"] <= self.step]
        if losses := [f"{x['loss']:.4f} at step {x['step']:,}" for x in trained if x["loss"]]:
            ends = " and ".join(dict.fromkeys([losses[0], losses[-1]]))
            parts.append(f"The loss of a training batch was {ends}.")
        return parts
