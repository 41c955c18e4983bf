"""The layers of a model. They name their dimensions, and know nothing of meshes or devices."""

from meshformer.layers import (
    attention,
    delta_net,
    experts,
    feed_forward,
    gemma,
    latent_attention,
    lstm,
)
from meshformer.layers.context import Context, repeatable
from meshformer.layers.projection import dense, linear
from meshformer.layers.stack import layer_stack
from meshformer.layers.weights import normal_weight, weight
from meshformer.ops.variables import mark_matrix

__all__ = [
    "Context",
    "attention",
    "delta_net",
    "dense",
    "experts",
    "feed_forward",
    "gemma",
    "latent_attention",
    "layer_stack",
    "linear",
    "lstm",
    "mark_matrix",
    "normal_weight",
    "repeatable",
    "weight",
]
