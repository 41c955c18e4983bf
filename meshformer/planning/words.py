"""Plain words for the dimensions, tensors and collectives of the built-in models.

Anything that these tables do not know, such as a tensor of a user's own layer, keeps its name.
"""

import re
from collections.abc import Set
from typing import NamedTuple

from meshformer.config.mesh import LAYERS_DIM, MICROBATCH_DIM, Partition

DATA, SHARDED, TENSOR = "data parallel", "sharded weights", "tensor parallel"
CONTEXT, EXPERT, PIPELINE = "context parallel", "expert parallel", "pipeline parallel"
FULLY_SHARDED = "fully sharded data parallel"
# What the devices along a mesh axis do, for each way to use the axis.
EXPLANATIONS = {
    DATA: "Each device trains on different rows of the batch, and their gradients are summed, "
    "as in DDP.",
    SHARDED: "Each device stores a part of the weights, gradients and optimizer state, and "
    "gathers a whole weight only while it needs it, as in FSDP or ZeRO-3.",
    FULLY_SHARDED: "Each device trains on different rows of the batch, and stores only a part "
    "of the weights. It gathers a whole weight just while it needs it, as in FSDP or ZeRO-3.",
    TENSOR: "Each device holds a part of a layer's matrices and computes with that part. The "
    "devices combine their results in every layer that is split.",
    CONTEXT: "Each device reads a different stretch of the same rows. Attention passes its keys "
    "and values round these devices.",
    EXPERT: "Each device holds some of the experts. Tokens travel to their experts and back.",
    PIPELINE: "Each device is a stage that holds some of the layers, and passes each "
    "microbatch on to the next stage.",
}
KINDS_OF_MEMORY = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "activations": "activations",
    "overhead": "overhead",
}
SCRATCH = "An operation's scratch space"
COLLECTIVES = {
    "allreduce": "all-reduce",
    "allconcat": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "shift": "send to a neighbour",
}


class Dimension(NamedTuple):
    """A dimension's `label` in a shape, the `items` that it counts, and the name of its split."""

    label: str
    items: str
    parallelism: str = TENSOR


_DIMENSIONS = {
    "batch": Dimension("rows", "rows of a batch", DATA),
    "outer_batch": Dimension("groups of rows", "groups of rows in a batch", DATA),
    "inner_batch": Dimension("rows", "rows of a group", DATA),
    MICROBATCH_DIM: Dimension("microbatches", "microbatches", PIPELINE),
    LAYERS_DIM: Dimension("layers", "layers", PIPELINE),
    "length": Dimension("tokens", "tokens of a row", CONTEXT),
    "memory_length": Dimension("keys", "keys of a row", CONTEXT),
    "max_length": Dimension("positions", "learned positions"),
    "d_model": Dimension("hidden size", "features of the hidden state"),
    "d_ff": Dimension("MLP size", "inner features of each MLP"),
    "heads": Dimension("heads", "attention heads"),
    "memory_heads": Dimension("key-value heads", "key-value heads"),
    "global_memory_heads": Dimension("key-value heads", "key-value heads of global attention"),
    "d_kv": Dimension("head size", "features of each attention head"),
    "d_key": Dimension("key size", "features of each key"),
    "d_value": Dimension("value size", "features of each value"),
    "query_and_gate": Dimension("query and gate size", "features of each query and its gate"),
    "delta_key": Dimension("key size", "features of each DeltaNet key"),
    "delta_value": Dimension("value size", "features of each DeltaNet value"),
    "delta_group": Dimension("values a key", "value heads of each DeltaNet key"),
    "delta_chunks": Dimension("chunks", "chunks of a row"),
    "d_block_embedding": Dimension("embedding size", "features of each layer's own embedding"),
    "qkvo": Dimension("projections", "projections of attention"),
    "q_latent": Dimension("query rank", "features of the compressed queries"),
    "kv_latent": Dimension("key-value rank", "features of the compressed keys and values"),
    "vocab": Dimension("vocabulary", "entries of the vocabulary"),
    "experts": Dimension("experts", "experts of each layer", EXPERT),
    "expert_x": Dimension("groups of experts", "groups of experts", EXPERT),
    "expert_y": Dimension("experts", "experts of each group", EXPERT),
    "expert_hidden": Dimension("expert size", "inner features of each expert"),
    "layer_norms": Dimension("norms", "norms"),
    "lora_rank": Dimension("LoRA rank", "ranks of each adapter"),
}
# The first pattern that a weight's name contains describes it.
_WEIGHTS = {
    r"_lora_[ab]$": "LoRA adapter",
    r"positional_embedding": "Position embedding",
    r"(inputs|targets|shared)_embedding$": "Token embedding",
    r"per_layer_embedding": "A layer's token embedding",
    r"softmax": "Output projection",
    r"norm_(scale|bias)$": "Norm weights",
    r"bias$": "Bias",
    r"att/qkvo$": "Attention Q, K, V and output",
    r"att/qo$": "Attention Q and output",
    r"att/kv$": "Attention K and V",
    r"(^|[/_])att/": "Attention matrix",
    r"/h?moe(_\dd)?/(.*/)?(gat|rout)": "Router",
    r"/h?moe(_\dd)?/shared/": "Shared expert's matrix",
    r"/h?moe(_\dd)?/": "Experts' matrices",
    r"/dense_relu_dense/": "MLP matrix",
    r"/delta_net/": "DeltaNet matrix",
    r"/lstm/": "LSTM matrix",
}
# The first of these sets of dimensions that an activation has describes it.
_ACTIVATIONS = [
    ({"vocab"}, "Logits"),
    ({"d_ff"}, "Inside an MLP"),
    ({"expert_hidden"}, "Inside the experts"),
    ({"experts", "d_model"}, "Experts' inputs"),
    ({"experts"}, "Router's scores"),
    ({"heads", "length", "memory_length"}, "Attention scores"),
    ({"memory_heads"}, "Keys and values"),
    ({"global_memory_heads"}, "Keys and values"),
    ({"delta_value"}, "Inside DeltaNet"),
    ({"heads"}, "Inside attention"),
    ({"d_model", "length"}, "Hidden states"),
]


def dimension(name: str) -> Dimension:
    return _DIMENSIONS.get(name, Dimension(name, f"entries of {name}"))


def weight(path: str) -> str:
    return next((text for pattern, text in _WEIGHTS.items() if re.search(pattern, path)), path)


def activation(path: str, dims: Set[str]) -> str:
    return next((text for needed, text in _ACTIVATIONS if needed <= dims), path)


def tensor(name: str, x: Partition) -> str:
    """What a tensor is. `name` is its key in `Plan.tensors`, which begins with its kind."""
    kind, _, path = name.partition(" ")
    return weight(path) if kind == "weight" else activation(path, {dim for dim, _ in x.dims})
