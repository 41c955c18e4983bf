"""Every hparam, with its default (that of `mtf_transformer_base`), its range and its meaning."""

import dataclasses
from typing import Any

from meshformer.config.options import Options, option

MAX_SIZE = 2**24
MAX_LAYERS = 4096
DTYPES = ("float32", "bfloat16", "float16")
SECOND_POLICIES = ("all", "none", "threshold", "random")


def size(default: int, doc: str, low: int = 1) -> int:
    return option(default, doc, low=low, high=MAX_SIZE)


def fraction(default: float, doc: str) -> float:
    return option(default, doc, low=0, below=1)


@dataclasses.dataclass
class Declarations(Options):
    # The mesh. These change speed and memory, never the result.
    mesh_shape: str = option("model:8", "The mesh's axes and sizes, as `batch:2;model:4`.")
    layout: str = option(
        "batch:batch;vocab:model;d_ff:model;heads:model",
        "Which dimension is split over which axis, as `dimension:axis;...`, or `auto`.",
    )
    mesh_impl: str = option(
        "auto",
        "How the mesh runs. `auto` is `xla` where JAX has a GPU or a TPU, and else `simd`.",
        choices=("auto", "xla", "simd", "placement"),
    )
    scan_layers: bool = option(True, "Under `xla`, equal blocks are compiled once, as a loop.")
    fused_attention: str = option(
        "auto",
        "Under `xla`, the kernel for attention. `auto` is cuDNN's on a GPU and splash on a TPU.",
        choices=("auto", "none", "cudnn", "splash"),
    )
    deterministic: bool = option(False, "Ask an accelerator for steps that repeat bit for bit.")
    storage_layout: str = option(
        "", "Further splits for stored weights and optimizer state only, as `d_model:batch`."
    )
    num_microbatches: int = size(1, "Parts of a batch that run in turn, adding up gradients.")
    pipeline_rounds: int = size(
        1, "Groups of layers that each stage of `layout=layers:AXIS` runs. More of them idle less."
    )
    recompute_grads: bool = option(False, "Recompute each layer's activations for its gradient.")

    # Batches.
    batch_size: int = size(64, "Sequences in a step, over the whole mesh.")
    outer_batch_size: int = size(
        0, "If set, `batch` becomes `outer_batch` of this size and `inner_batch`.", low=0
    )
    max_length: int = size(256, "Tokens in a row, at most.")
    max_position_embeddings: int = size(
        0, "The model's context, and the rows of its learned positions; 0 is `max_length`.", low=0
    )

    # The model's shape.
    transformer_type: str = option(
        "encdec", "Which stacks there are.", choices=("encdec", "decoder", "encoder")
    )
    encoder_layers: list[str] = option(["att", "drd"] * 6, "The encoder's layer types, in order.")
    decoder_layers: list[str] = option(
        ["att", "enc_att", "drd"] * 6, "The decoder's layer types, in order."
    )
    encoder_replicate_factor: int = option(1, "Repeats `encoder_layers`.", low=1, high=MAX_LAYERS)
    decoder_replicate_factor: int = option(1, "Repeats `decoder_layers`.", low=1, high=MAX_LAYERS)
    d_model: int = size(512, "Width of the residual stream.")
    d_ff: int = size(2048, "Hidden width of `drd`.")
    d_kv: int = size(128, "Width of one attention head.")
    num_heads: int = size(8, "Attention heads.")
    vocab_divisor: int = size(128, "The vocabulary is padded to a multiple of this.")
    shared_embedding: bool = option(True, "Inputs use the targets' embedding.")
    shared_embedding_and_softmax_weights: bool = option(True, "Logits use the embedding too.")
    scale_shared_logits: bool = option(True, "Divide logits from a shared table by sqrt(d_model).")
    scale_embedding: bool = option(False, "Multiply embeddings by sqrt(d_model), as Gemma does.")
    type_vocab_size: int = size(0, "Token types that have an embedding, as in BERT.", low=0)

    # Heads.
    masked_word_head: bool = option(False, "BERT's: a dense layer and a norm, and biased logits.")
    class_labels: list[str] = option([], "If set, the model classifies each text as one of these.")
    classifier_pooler: bool = option(False, "Classify the first token, after a dense tanh layer.")
    classifier_dropout: float = fraction(0.0, "Dropout before the classifier.")

    # Blocks.
    activation: str = option(
        "relu",
        "That of `drd` and experts. Those with `glu` are gated; `_tanh` is GELU's approximation.",
        choices=("relu", "gelu", "gelu_tanh", "swish", "swiglu", "geglu", "geglu_tanh"),
    )
    normalization: str = option("rms", "RMS norm or LayerNorm.", choices=("rms", "layer"))
    norm_epsilon: float = option(1e-6, "Added to the variance in every norm.", low=0)
    norm_position: str = option(
        "pre",
        "A norm comes before each layer, after its residual sum (BERT), or on both sides (Gemma).",
        choices=("pre", "post", "sandwich"),
    )
    qk_norm: bool = option(False, "RMS norm on each head's queries and keys, in self-attention.")
    use_bias: bool = option(False, "Biases in attention, `drd` and the norms.")
    attention_bias: str = option(
        "none", "Projections with a bias even without `use_bias`.", choices=("none", "qkv", "qkvo")
    )
    position_encoding: str = option(
        "learned",
        "A learned table, rotary positions, T5's relative bias, or nothing.",
        choices=("learned", "rotary", "relative", "none"),
    )
    position_offset: int = size(0, "Learned rows before the first position (RoBERTa).", low=0)
    rope_theta: float = option(10000.0, "Base of the rotary frequencies.", low=1)
    rope_scaling: dict[str, Any] = option(
        {}, "As in transformers: `{rope_type:linear,factor:4}`, or the type `llama3` or `yarn`."
    )
    rope_local_theta: float = option(0.0, "If set, the base of `local_att`, unscaled.", low=0)
    relative_attention_num_buckets: int = size(32, "Buckets of the relative bias.", low=4)
    relative_attention_max_distance: int = size(128, "Distance of the last bucket.", low=2)
    num_memory_heads: int = size(0, "Key and value heads; 0 means one for each head.", low=0)
    shared_kv: bool = option(False, "Keys serve as values too.")
    encoder_num_heads: int = size(0, "If set, the encoder's own `num_heads`.", low=0)
    decoder_num_heads: int = size(0, "If set, the decoder's own `num_heads`.", low=0)
    encoder_num_memory_heads: int = size(0, "If set, the encoder's own `num_memory_heads`.", low=0)
    decoder_num_memory_heads: int = size(0, "If set, the decoder's own `num_memory_heads`.", low=0)
    encoder_shared_kv: bool = option(False, "`shared_kv` for the encoder alone.")
    decoder_shared_kv: bool = option(False, "`shared_kv` for the decoder alone.")
    scale_attention: bool = option(False, "Divide attention scores by sqrt(d_kv).")
    query_pre_attn_scalar: float = option(0.0, "If set, it stands for d_kv there.", low=0)
    extra_logit: bool = option(False, "Every query may also attend to a key and value of zeros.")
    local_attention_window_size: int = size(128, "Positions that `local_att` sees, its own too.")
    local_attention_zero_keys: bool = option(
        False, "A window that begins before the row sees zero keys there, as in Tensor2Tensor."
    )
    compression_factor: int = size(4, "Positions that `compressed_att` pools into one key.")
    stateful: bool = option(False, "`lstm` carries its state from batch to batch.")
    initializer_range: float = option(
        0.0, "If set, the deviation of every initial matrix; 0 scales each by its fan-in.", low=0
    )

    # Experts.
    moe_num_experts: int = size(16, "Experts of `moe`.")
    moe_expert_x: int = size(8, "Teams of experts in `hmoe`.")
    moe_expert_y: int = size(4, "Experts in each team.")
    moe_hidden_size: int = size(4096, "Hidden width of one expert.")
    moe_gating: str = option(
        "top_2",
        "Two experts a token, or one: `switch` is `top_1`.",
        choices=("top_2", "top_1", "switch"),
    )
    moe_dropless: bool = option(False, "No token is dropped, and there is no capacity.")
    moe_top_k: int = size(0, "If set, the experts for each token of a dropless layer.", low=0)
    moe_shared_experts: int = size(0, "Further experts that every token goes through.", low=0)
    moe_group_size: int = size(1024, "Tokens of a row that compete for the experts' places.")
    moe_capacity_factor_train: float = option(1.25, "Places for each token of a group.", low=0)
    moe_capacity_factor_eval: float = option(2.0, "The same outside training.", low=0)
    moe_capacity_factor_second_level: float = option(1.0, "The same within a team.", low=0)
    moe_second_policy_train: str = option(
        "random", "Which second choices stand.", choices=SECOND_POLICIES
    )
    moe_second_policy_eval: str = option(
        "random", "The same outside training.", choices=SECOND_POLICIES
    )
    moe_second_threshold_train: float = option(
        0.2, "The gate from which a second choice is sure to stand.", low=1e-9
    )
    moe_second_threshold_eval: float = option(0.2, "The same outside training.", low=1e-9)
    moe_loss_coef: float = option(0.01, "Weight of the loss that balances the experts.", low=0)
    moe_padding_takes_capacity: bool = option(
        False, "Route as Tensor2Tensor does: padding competes too, and groups run across rows."
    )

    # Denoising.
    decoder_type: str = option(
        "autoregressive",
        "The decoder predicts each next target, or restores noisy ones all at once.",
        choices=("autoregressive", "denoising"),
    )
    noising_spec_train: dict[str, Any] = option(
        {"type": "mask", "prob": 0.15}, "The noise, `mask` or `random_zipfian`, and its chance."
    )
    noising_spec_eval: dict[str, Any] = option(
        {"type": "mask", "prob": 0.15}, "The same in evaluation."
    )
    noising_use_eval_during_train: float = option(
        0.1, "Share of training rows that get the noise of evaluation.", low=0, high=1
    )

    # Fine-tuning.
    frozen_weights: list[str] = option([], "Weights that do not train, as `[*_embedding,att_0]`.")
    frozen_dtype: str = option("float32", "Type in which frozen matrices are held.", choices=DTYPES)
    lora_rank: int = size(0, "If set, only adapters of this rank and a head train.", low=0)
    lora_alpha: float = option(8.0, "Adapters are scaled by this over `lora_rank`.", low=1e-30)
    lora_dropout: float = fraction(0.0, "Dropout of each adapter's input.")
    lora_targets: list[str] = option(
        [], "Projections to adapt, by peft's names, or `[all-linear]`. Default: queries and values."
    )
    lora_fused_qkv: bool = option(False, "Those two choices adapt q, k and v as one, like GPT-2.")

    # Regularisation and loss.
    layer_prepostprocess_dropout: float = fraction(
        0.1, "Dropout after the embedding, each layer and the last norm."
    )
    attention_dropout: float = fraction(0.1, "Dropout of attention weights.")
    relu_dropout: float = fraction(0.1, "Dropout of the hidden units of `drd`.")
    layer_prepostprocess_dropout_broadcast_dims: str = option(
        "length", "Which of `batch;length;d_model` share a mask, by name or number."
    )
    attention_dropout_broadcast_dims: str = option(
        "length", "Which of `batch;heads;length;memory_length` share a mask."
    )
    relu_dropout_broadcast_dims: str = option(
        "length", "Which of `batch;length;d_ff` share a mask."
    )
    label_smoothing: float = fraction(0.1, "Probability spread over all ids, in training.")
    z_loss: float = option(0.0, "Weight of the squared log partition function, in training.", low=0)

    # Precision.
    activation_dtype: str = option("bfloat16", "Type of activations and products.", choices=DTYPES)
    slice_dtype: str = option(
        "float32", "Weights train in float32 only: less loses small updates.", choices=("float32",)
    )
    master_dtype: str = option("bfloat16", "Type of Hugging Face exports.", choices=DTYPES)
    mixed_precision_optimizer_init_loss_scale: float = option(
        32768.0, "The first loss scale under float16.", low=1
    )

    # The optimizer.
    optimizer: str = option(
        "Adafactor",
        "The update rule. `Muon` is for the blocks' matrices, and leaves the rest to AdamW.",
        choices=("Adafactor", "Adam", "AdamW", "Muon", "SGD"),
    )
    ema_decay: float = fraction(
        0.0, "If set, the decay of a moving average of the weights, used outside training."
    )
    clip_grad_norm: float = option(0.0, "Largest global gradient norm; 0 does not clip.", low=0)
    max_skipped_steps: int = option(
        0, "Steps in a row that may be skipped for a loss or a gradient that is not finite.", low=0
    )
    weight_decay: float = option(1e-6, "Of AdamW and Muon, but not for norms and biases.", low=0)
    optimizer_adam_beta1: float = fraction(0.85, "Decay of Adam's mean.")
    optimizer_adam_beta2: float = fraction(0.997, "Decay of Adam's second moment.")
    optimizer_adam_epsilon: float = option(1e-6, "Added to the root of that moment.", low=1e-30)
    optimizer_adam_corrected_epsilon: bool = option(
        False, "Add it after the bias correction, as PyTorch does, not before, as TensorFlow does."
    )
    optimizer_muon_momentum: float = fraction(0.95, "Decay of Muon's Nesterov momentum.")
    optimizer_muon_update_rms: float = option(
        0.2, "Root mean square of its update, over the rate. AdamW's is about 0.2.", low=0
    )
    optimizer_muon_ns_steps: int = option(5, "Its Newton-Schulz steps.", low=1, high=99)
    optimizer_adafactor_beta1: float = fraction(0.0, "Adafactor's momentum.")
    optimizer_adafactor_beta2: float = fraction(0.999, "Its decay under the type `Adam`.")
    optimizer_adafactor_decay_type: str = option(
        "pow", "How its second moment decays.", choices=("pow", "Adam")
    )
    optimizer_adafactor_memory_exponent: float = option(0.8, "Exponent of the type `pow`.", low=0)
    optimizer_adafactor_factored: bool = option(True, "Keep row and column means only.")
    optimizer_adafactor_clipping_threshold: float = option(
        1.0, "Largest root mean square of an update.", low=1e-30
    )
    optimizer_adafactor_multiply_by_parameter_scale: bool = option(
        True, "Scale each update by its weight's root mean square."
    )

    # The learning rate.
    train_steps: int = option(250000, "The step at which training and decay end.", low=0)
    learning_rate_schedule: str = option(
        "linear_warmup*rsqrt_decay*linear_decay", "Factors of the rate, joined by `*`."
    )
    learning_rate_constant: float = option(1.0, "The factor `constant`.", low=0)
    learning_rate_warmup_steps: int = option(10000, "Length of the warm-up.", low=0)
    learning_rate_decay_steps: int = option(5000, "Length of a decay or a cycle.", low=1)
    learning_rate_decay_rate: float = option(1.0, "Base of `exp_decay`.", low=0, high=1)
    learning_rate_decay_staircase: bool = option(False, "Decay exponentially in whole steps.")
    learning_rate: float = option(0.1, "Base rate of the factor `legacy`.", low=0)
    learning_rate_decay_scheme: str = option(
        "none", "Decay of the factor `legacy`.", choices=("none", "noam", "exp", "cosine", "sqrt")
    )
    learning_rate_cosine_cycle_steps: int = option(250000, "Half a period of `cosine`.", low=1)
    hidden_size: int = size(64, "Read only by `rsqrt_hidden_size` and `noam`.")

    # Decoding.
    sampling_method: str = option(
        "argmax", "Whether decoding samples by default.", choices=("argmax", "random")
    )
    sampling_temp: float = option(1.0, "The default temperature when it does.", low=0)
    decode_length_multiplier: float = option(1.5, "Output tokens allowed an input token.", low=0)
    decode_length_constant: float = option(10.0, "Output tokens allowed on top.", low=0)
    decode_extra_length: int = size(100, "Tokens that a language model may add to a prompt.")
