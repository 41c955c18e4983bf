"""Llama: RMS norm, rotary positions, a gated feed-forward layer and grouped heads."""

from collections.abc import Iterator
from typing import Any, ClassVar

from meshformer.config.hparams import HParams
from meshformer.interop.huggingface.family import Config, Family
from meshformer.interop.huggingface.mappings import (
    HEADS_BY_MODEL,
    MODEL_BY_HEADS,
    TRANSPOSED,
    VECTOR,
    WeightMapping,
)

# Rotary positions have no table, so a user can raise max_length to the model's whole context.
DEFAULT_LENGTH = 1024


class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "attention_dropout": 0.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    fixed: ClassVar = {
        "attention_bias": False,
        "mlp_bias": False,
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
    }
    renamed: ClassVar = {
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "num_heads",
        "rms_norm_eps": "norm_epsilon",
        "rope_theta": "rope_theta",
        "attention_dropout": "attention_dropout",
    }
    shared: ClassVar = {
        "transformer_type": "decoder",
        "position_encoding": "rotary",
        "normalization": "rms",
        "use_bias": False,
        "scale_attention": True,
        "scale_shared_logits": False,
    }
    activation_key = "hidden_act"
    activations: ClassVar = {
        "silu": "swiglu",
        "swish": "swiglu",
        "gelu": "geglu",
        "gelu_pytorch_tanh": "geglu_tanh",
        "gelu_new": "geglu_tanh",
    }
    embedding = "model.embed_tokens.weight"
    unused = r"\.rotary_emb\.inv_freq$"
    prefix = "model."

    def derived_hparams(self, config: Config) -> dict[str, Any]:
        # transformers 5 renamed rope_scaling, and moved rope_theta into it.
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope, heads = config.get(key) or {}, config["num_attention_heads"]
        is_plain = rope.get("rope_type", rope.get("type", "default")) == "default"
        if not is_plain or rope.get("partial_rotary_factor", 1) != 1:
            raise self.refusal(key, rope, "only plain rotary positions are")
        if config["hidden_size"] % heads:
            raise self.refusal(
                "hidden_size", config["hidden_size"], f"{heads} heads must divide it"
            )
        memory_heads = config.get("num_key_value_heads") or heads
        return {
            "rope_theta": rope.get("rope_theta", config["rope_theta"]),
            "d_kv": config.get("head_dim") or config["hidden_size"] // heads,
            "num_memory_heads": memory_heads if memory_heads != heads else 0,
            "decoder_layers": self.blocks(["att", "drd"], config["num_hidden_layers"]),
            "max_length": min(config["max_position_embeddings"], DEFAULT_LENGTH),
        }

    def derived_config(self, hparams: HParams) -> Config:
        return {
            "head_dim": hparams.d_kv,
            "num_key_value_heads": hparams.num_memory_heads or hparams.num_heads,
            "num_hidden_layers": len(hparams.stack_layers("decoder")) // 2,
            "max_position_embeddings": hparams.max_length,
        }

    def mappings(self, hparams: HParams) -> Iterator[WeightMapping]:
        is_grouped = hparams.num_memory_heads not in (0, hparams.num_heads)
        norms = []
        for n in range(len(hparams.stack_layers("decoder")) // 2):
            block = f"model.layers.{n}"
            norms += [f"{block}.input_layernorm", f"{block}.post_attention_layernorm"]
            for stacked in ["qo", "kv"] if is_grouped else ["qkvo"]:
                ours = f"decoder/att_{2 * n}/att/{stacked}"
                for index, part in enumerate(stacked):
                    axes = MODEL_BY_HEADS if part == "o" else HEADS_BY_MODEL
                    yield WeightMapping(f"{block}.self_attn.{part}_proj.weight", ours, axes, index)
            for theirs, name in [("gate", "wi"), ("up", "wi_linear"), ("down", "wo")]:
                ours = f"decoder/drd_{2 * n + 1}/dense_relu_dense/{name}/kernel"
                yield WeightMapping(f"{block}.mlp.{theirs}_proj.weight", ours, TRANSPOSED)
        for row, norm in enumerate([*norms, "model.norm"]):
            yield WeightMapping(f"{norm}.weight", "decoder/layer_norm_scale", VECTOR, row)
