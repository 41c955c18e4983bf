"""Refuses hparams that the user has set but the run would not read, and says why it would not."""

import re
from typing import Any, cast

from meshformer.config.groups import ScheduleConfig, TransformerConfig
from meshformer.config.groups.gemma import GEMMA_LAYERS
from meshformer.config.hparams import HParams
from meshformer.config.mesh import LAYERS_DIM
from meshformer.config.options import Origin
from meshformer.config.registry import BUILT_IN_MODELS
from meshformer.errors import MeshformerError
from meshformer.program.schedule import FACTORS
from meshformer.program.shapes import EXPERT_LAYERS

_ATTENTION = {"att", "self_att", "local_att", "local_self_att", "enc_att", "compressed_att"}
_ATTENTION |= {"nope_att", "local_nope_att"}
_GEMMA = set(GEMMA_LAYERS)
_GEMMA_LOCAL = {name for name in _GEMMA if "local" in name}
_ANY_ATTENTION = {*_ATTENTION, *_GEMMA, "latent_att"}
# Maps a pattern of hparam names to the layer types that read those hparams.
_READ_BY_LAYERS = {
    "d_ff|relu_dropout.*": {"drd", *_GEMMA},
    "moe_.*": EXPERT_LAYERS | _GEMMA,
    "moe_shared_.*": EXPERT_LAYERS,
    "moe_num_experts": {"moe", "moe_1d", *_GEMMA},
    "moe_expert_[xy]|moe_capacity_factor_second_level": {"hmoe", "moe_2d"},
    "local_attention_.*": {"local_att", "local_self_att", "local_nope_att", *_GEMMA_LOCAL},
    "rope_local_theta": {"local_att", "local_self_att", *_GEMMA_LOCAL},
    "attention_gate|qk_norm.*|(.*_)?shared_kv": _ATTENTION,
    "delta_net_.*": {"delta_net"},
    "latent_.*": {"latent_att"},
    "gemma_.*": _GEMMA,
    "gemma_global_.*|gemma_keys_as_values": _GEMMA - _GEMMA_LOCAL,
    "compression_factor": {"compressed_att"},
    "(.*_)?num_memory_heads|partial_rotary_factor": _ATTENTION | _GEMMA,
    "query_pre_attn_scalar": _ATTENTION | _GEMMA,
    "attention_sinks": _ANY_ATTENTION,
    "(encoder_|decoder_)?num_heads|d_kv|attention_dropout.*|extra_logit": _ANY_ATTENTION,
}
_LAYERS = {"drd", "lstm", "none", "delta_net", *_ANY_ATTENTION, *EXPERT_LAYERS}
_TASKS_WITH_GROUPS = ("dpo", "distill", "grpo")
_OWN_LOSS = (*_TASKS_WITH_GROUPS, "reward")
# Each entry has a pattern of hparam names, the hparam that decides whether they are read, and the
# values of it for which they are.
_READ_IN_TRAINING = [
    ("weight_decay", "optimizer", ["AdamW", "Muon"]),
    ("optimizer_adam_.*", "optimizer", ["Adam", "AdamW", "Muon"]),
    ("optimizer_muon_.*", "optimizer", ["Muon"]),
    ("optimizer_adafactor_.*", "optimizer", ["Adafactor"]),
    ("optimizer_adafactor_beta2", "optimizer_adafactor_decay_type", ["Adam"]),
    ("optimizer_adafactor_memory_exponent", "optimizer_adafactor_decay_type", ["pow"]),
    ("mixed_precision_.*", "activation_dtype", ["float16"]),
]
_READ_BY_THE_MODEL: list[tuple[str, str, list[Any]]] = [
    ("encoder_.*", "transformer_type", ["encdec", "encoder"]),
    ("decoder_.*", "transformer_type", ["encdec", "decoder"]),
    ("(latent_)?rope_.*|partial_rotary_factor", "position_encoding", ["rotary"]),
    ("qk_norm_across_heads", "qk_norm", [True]),
    ("position_offset", "position_encoding", ["learned"]),
    ("query_pre_attn_scalar", "scale_attention", [True]),
    ("moe_balance_rate", "moe_scores", ["sigmoid"]),
    ("moe_top_k", "moe_dropless", [True]),
    ("moe_(capacity|second|padding)_.*", "moe_dropless", [False]),
    ("relative_attention_.*", "position_encoding", ["relative"]),
    ("noising_.*", "decoder_type", ["denoising"]),
    ("moe_second_.*", "moe_gating", ["top_2"]),
    ("scale_shared_logits", "shared_embedding_and_softmax_weights", [True]),
]
# Each key is read only if the hparam that it maps to is not 0.
_READ_WITH = {
    "moe_shared_hidden_size": "moe_shared_experts",
    "moe_shared_gate": "moe_shared_experts",
    "moe_swiglu_alpha": "moe_swiglu_limit",
    "gemma_embedding_rows": "gemma_embedding_size",
}


def _read_by_the_schedule(config: ScheduleConfig) -> set[str]:
    """Returns the hparams that the schedule reads, by running its factors on a recording proxy."""
    read = {"learning_rate_schedule", "learning_rate", "learning_rate_is_peak"}

    class Recorder:
        def __getattr__(self, name: str) -> Any:
            read.add(name)
            return config[name]

    for factor in config.factors:
        for step in (0, config.learning_rate_warmup_steps + 1):
            FACTORS[factor](cast(ScheduleConfig, Recorder()), step)
    return read


def _why_not_in_schedule(name: str, config: ScheduleConfig) -> str:
    schedule = f'"{config.learning_rate_schedule}"'
    if name == "learning_rate_constant":
        return f"the schedule {schedule} has no factor constant, so set learning_rate"
    return f"no factor of learning_rate_schedule, which is {schedule}, reads it"


def _why_unread(name: str, hparams: HParams, is_our_model: bool) -> str | None:
    """Returns the reason why the run would not read the hparam `name`, or None if it would."""
    stacks, values = hparams[TransformerConfig].stacks, hparams.built_in_values()
    layers = {layer for stack in stacks for layer in values[f"{stack}_layers"]}
    # A user's own model or layer may read any of the model's hparams.
    is_ours = is_our_model and layers <= _LAYERS
    if name.startswith("lora_") and name != "lora_rank" and not values["lora_rank"]:
        return "lora_rank is 0"
    is_frozen = values["lora_rank"] or values["frozen_weights"]
    if name == "frozen_dtype" and values[name] != "float32" and not is_frozen:
        return "neither lora_rank nor frozen_weights is set"
    if name == "pipeline_rounds" and not re.search(rf"\b{LAYERS_DIM}:", values["layout"]):
        return f"layout has no rule for {LAYERS_DIM}"
    if name.startswith(("classifier_", "problem_type")) and is_ours and not values["class_labels"]:
        return "the model has no class_labels"
    # A user's own task may derive from any of ours.
    task, owner = values["task"], name.partition("_")[0]
    if owner in _TASKS_WITH_GROUPS and task != owner and task in (*_OWN_LOSS, "", "language_model"):
        return f"the task is not {owner}"
    if name in ("label_smoothing", "z_loss") and task in _OWN_LOSS:
        return f"the task {task} has no cross-entropy"
    could_have_experts = is_ours and layers & _GEMMA and not layers & EXPERT_LAYERS
    if name.startswith("moe_") and could_have_experts and not values["gemma_experts"]:
        return "gemma_experts is false"
    if is_ours and name in _READ_WITH and not values[_READ_WITH[name]]:
        return f"{_READ_WITH[name]} is 0"
    has_softmax = not values["class_labels"] or values["problem_type"].startswith("single_label")
    if name == "label_smoothing" and is_ours and not has_softmax:
        return f"problem_type is {values['problem_type']}"
    if name.startswith("learning_rate") or (name == "hidden_size" and is_ours):
        if name in _read_by_the_schedule(hparams[ScheduleConfig]):
            return None
        if name == "hidden_size":
            return "the model's width is d_model"
        return _why_not_in_schedule(name, hparams[ScheduleConfig])
    rules = _READ_IN_TRAINING + _READ_BY_THE_MODEL if is_ours else _READ_IN_TRAINING
    for pattern, decider, needed in rules:
        if re.fullmatch(pattern, name) and (value := values[decider]) not in needed:
            return f"{decider} is {value}, and it needs {' or '.join(map(str, needed))}"
    if not is_ours:
        return None
    for pattern, readers in _READ_BY_LAYERS.items():
        if re.fullmatch(pattern, name) and not layers & readers:
            lists = " or ".join(f"{stack}_layers" for stack in stacks)
            return f"there is no {min(readers, key=lambda x: (len(x), x))} layer in {lists}"
    return None


def is_read(name: str, hparams: HParams, model: str) -> bool:
    """Whether a run of this model reads the built-in hparam `name`."""
    return not _why_unread(name, hparams, model in BUILT_IN_MODELS)


def refuse_unread(hparams: HParams, model: str) -> None:
    # A value of 0, false or empty is allowed: a feature that the run lacks is already switched off.
    given = (name for name, value in hparams.built_in_values([Origin.USER]).items() if value)
    reasons = {name: _why_unread(name, hparams, model in BUILT_IN_MODELS) for name in given}
    if faults := [
        f"{n} is set, and this run would not read it: {x}." for n, x in reasons.items() if x
    ]:
        raise MeshformerError("\n".join([*faults, "Change that, or leave the hparam out."]))
