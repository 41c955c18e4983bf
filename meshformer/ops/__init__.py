"""Mesh TensorFlow operations, each with its shape rule, its gradient and its lowering."""

from meshformer.ops.activation import activate
from meshformer.ops.attention import attention
from meshformer.ops.attention_inputs import Conditions
from meshformer.ops.attention_kernel import Pattern
from meshformer.ops.base import count, local
from meshformer.ops.choosing import choose
from meshformer.ops.contraction import contract
from meshformer.ops.embedding import lookup
from meshformer.ops.experts import apply_experts
from meshformer.ops.grouped import apply_grouped_experts
from meshformer.ops.heads import repeat_heads, rotate
from meshformer.ops.loss import softmax_loss, token_log_probs, token_losses
from meshformer.ops.norm import layer_norm, rms_norm
from meshformer.ops.random import dropout, random_keys, uniform
from meshformer.ops.reshaping import (
    add_bias,
    cast,
    merge_batch,
    residual,
    split,
    transpose,
    unstack,
)
from meshformer.ops.routing import Groups, admit

__all__ = [
    "Conditions",
    "Groups",
    "Pattern",
    "activate",
    "add_bias",
    "admit",
    "apply_experts",
    "apply_grouped_experts",
    "attention",
    "cast",
    "choose",
    "contract",
    "count",
    "dropout",
    "layer_norm",
    "local",
    "lookup",
    "merge_batch",
    "random_keys",
    "repeat_heads",
    "residual",
    "rms_norm",
    "rotate",
    "softmax_loss",
    "split",
    "token_log_probs",
    "token_losses",
    "transpose",
    "uniform",
    "unstack",
]
