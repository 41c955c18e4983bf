"""Routers: which experts each token goes to, with what gates, and how evenly they are loaded."""

import dataclasses
import math
from typing import NamedTuple

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.config.groups import BatchConfig, ExpertsConfig, MeshConfig, TransformerConfig
from meshformer.errors import MeshformerError
from meshformer.io.units import agreeing, counted
from meshformer.layers.cache import is_decoding
from meshformer.layers.context import Context, Mean
from meshformer.layers.projection import linear
from meshformer.layers.weights import kernel, weight
from meshformer.ops.base import Dims, like, to_float32
from meshformer.ops.choosing import ChoiceRule
from meshformer.ops.routing import BiasedLoads
from meshformer.program.initializers import Constant

# As in Tensor2Tensor. Without it, rounding down at two levels could give the experts of a small
# group no capacity.
SMALLEST_HMOE_CAPACITY = 4


class Routing(NamedTuple):
    """A router's decisions. `gates` and `choices` are [batch..., length, choice...].

    A choice is a flat index into the dimensions `experts`, or -1 if it was dropped. `groups` is
    None in decoding, where no token is dropped for lack of capacity.
    """

    gates: mtf.Tensor
    choices: mtf.Tensor
    experts: Dims
    groups: ops.Groups | None


class _Level(NamedTuple):
    """The result of one level of routing.

    `wanted` and `admitted` hold experts' indexes, or -1 for no choice. `admitted` also has -1 where
    the expert was full.
    """

    gates: mtf.Tensor
    wanted: mtf.Tensor
    admitted: mtf.Tensor


def one_hot_choices(choices: mtf.Tensor, experts: mtf.Dimension) -> mtf.Tensor:
    """Returns float32 one-hot vectors along `experts`. A dropped choice, -1, gives zeros."""

    def one_hot(choices: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(choices, experts.size)

    return ops.local(one_hot, [choices], [*choices.shape, experts], tf.float32)


def _capacity(tokens: int, factor: float, experts: int, least: int) -> int:
    return min(tokens, max(least, int(tokens * factor / experts)))


def _groups(context: Context, experts: int, least: int = 1) -> ops.Groups | None:
    """Returns the groups of tokens that compete for the experts' capacity, or None in decoding.

    They depend on `max_length`, and not on the length to which this batch is padded.
    """
    if is_decoding(context.mesh):
        return None
    config, batch = context.hparams[ExpertsConfig], context.hparams[BatchConfig]
    microbatches = context.hparams[MeshConfig].num_microbatches
    size, stride = config.moe_group_size, batch.max_length
    size = size if config.moe_padding_takes_capacity else min(size, stride)
    # Outside training, a row may be longer than max_length.
    stride = max(stride, context.tokens.real.shape[-1].size)
    if not config.moe_padding_takes_capacity:
        stride = size * math.ceil(stride / size)
    tokens = batch.batch_size // microbatches * stride
    if microbatches > 1 and tokens % size:
        raise MeshformerError(
            f"a microbatch of {counted(tokens, 'token')} would cut through a group of {size}, and "
            "so change which tokens are dropped. Lower num_microbatches or moe_group_size, or set "
            "moe_padding_takes_capacity=false."
        )
    factor = (
        config.moe_capacity_factor_train if context.training else config.moe_capacity_factor_eval
    )
    if config.moe_dropless:
        # A dropless layer needs groups only for its balance loss, so every token fits.
        factor = experts
    return ops.Groups(size, stride, _capacity(size, factor, experts, least))


def _competing_tokens(context: Context) -> mtf.Tensor:
    """Returns a mask of the tokens that take up capacity, which may include the padding."""
    config, real = context.hparams[ExpertsConfig], context.tokens.real
    return mtf.ones_like(real) if config.moe_padding_takes_capacity else real


def _kept_choices(gates: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Returns a factor for each gate: 1 to keep the choice, and 0 to withdraw it.

    The first choice is always kept. `moe_second_policy_train` or `moe_second_policy_eval` decides
    on the others.
    """
    config = context.hparams[ExpertsConfig]
    if context.training:
        policy, threshold = config.moe_second_policy_train, config.moe_second_threshold_train
    else:
        policy, threshold = config.moe_second_policy_eval, config.moe_second_threshold_eval
    if config.moe_dropless:
        policy = "all"
    inputs = [gates]
    if policy == "random" and context.training:
        varied = gates.shape.dims[len(context.dims.batch) :]
        inputs.append(ops.uniform(context.noise.row_seeds, context.noise.salt(), varied))

    def standing(gates: tf.Tensor, noise: tf.Tensor | None = None) -> tf.Tensor:
        if policy == "random":
            # Outside training the factor is the probability itself, so that results are repeatable.
            chance = tf.minimum(gates / threshold, 1.0)
            second = chance if noise is None else to_float32(noise < chance)
        elif policy == "threshold":
            second = to_float32(gates > threshold)
        else:
            second = tf.fill(gates.shape, float(policy == "all"))
        return tf.where(tf.range(gates.shape[-1]) == 0, 1.0, second)

    return ops.local(standing, inputs, *like(gates))


def _choice_rule(config: ExpertsConfig, experts: int) -> ChoiceRule:
    count = min(experts, config.experts_per_token)
    groups, top_groups = config.moe_expert_groups, config.moe_top_groups
    if groups > 1 and (experts % groups or experts < 2 * groups):
        raise MeshformerError(
            f"moe_expert_groups is {groups}, and must divide the {counted(experts, 'expert')} into "
            "equal groups of two or more."
        )
    if not (fewest := math.ceil(count * groups / experts)) <= top_groups <= groups:
        raise MeshformerError(
            f"moe_top_groups is {top_groups}, and must be from {fewest} to {groups}: a token takes "
            f"{counted(count, 'expert')}, and there {agreeing(groups, 'is', 'are')} "
            f"{counted(groups, 'group')} of {experts // groups}."
        )
    # By default a single gate is not normalized: it would always be 1, and the router would get no
    # gradient.
    normalizes = {"several": count > 1, "always": True, "never": False}[config.moe_normalize_gates]
    return ChoiceRule(count, config.moe_scores == "sigmoid", normalizes, groups, top_groups)


def _route_level(
    logits: mtf.Tensor,
    context: Context,
    groups: ops.Groups | None,
    outer: _Level | None = None,
    scales: mtf.Tensor | None = None,
    bias: mtf.Tensor | None = None,
) -> _Level:
    """Chooses experts along the last dimension of `logits`, and adds the balance loss.

    With `outer`, this is the second level, which chooses within each team that `outer` chose.
    """
    config, experts = context.hparams[ExpertsConfig], [logits.shape[-1]]
    width, choice = experts[0].size, "inner_choice" if outer else "choice"
    probabilities, gates, choices = ops.choose(
        logits, choice, _choice_rule(config, width), scales, bias
    )
    kept = _kept_choices(gates, context)
    gates *= kept

    def withdraw(choices: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        return tf.where(kept > 0, choices, -1)

    def within(choices: tf.Tensor, teams: tf.Tensor) -> tf.Tensor:
        teams = teams[..., None]
        return tf.where((choices >= 0) & (teams >= 0), teams * width + choices, -1)

    wanted = admitted = choices = ops.local(withdraw, [choices, kept], *like(choices))
    if outer:
        gates *= outer.gates
        wanted, admitted = (
            ops.local(within, [choices, teams], *like(choices))
            for teams in (outer.wanted, outer.admitted)
        )
        experts.insert(0, mtf.Dimension("outer_experts", config.moe_expert_x))
    if groups:
        within_capacity, shares = ops.admit(admitted, _competing_tokens(context), experts, groups)
        admitted = admitted if config.moe_dropless else within_capacity
        factor = config.moe_loss_coef * width / (outer.gates.shape[-1].size if outer else 1)
        context.add_loss("moe_balance_loss", mtf.reduce_sum(probabilities * shares) * factor)
    return _Level(gates, wanted, admitted)


def _report_loads(level: _Level, experts: int, context: Context) -> mtf.Tensor:
    """Adds the metrics of routing, and returns how often real tokens chose each expert.

    The metrics are each expert's share of those choices, and the share that was dropped.
    """

    def tally(wanted: tf.Tensor, admitted: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        wanted, admitted = (tf.reshape(x, [*real.shape, -1]) for x in (wanted, admitted))
        made = tf.cast(real, tf.int32)[..., None] * tf.cast(wanted >= 0, tf.int32)
        totals = [tf.reduce_sum(made * tf.cast(admitted < 0, tf.int32)), tf.reduce_sum(made)]
        return tf.concat([tf.math.unsorted_segment_sum(made, wanted, experts), totals], 0)

    # All counts are in one vector, so that a split batch costs one all-reduce.
    inputs = [level.wanted, level.admitted, context.tokens.real]
    counts = ops.count(tally, inputs, [mtf.Dimension("expert_unsplit", experts + 2)])
    loads, dropped, made = ops.split(counts, [experts, None, None])
    context.add_metric("moe_dropped", Mean(dropped, made))
    layer = "/".join(tf1.get_variable_scope().name.split("/")[-2:])
    context.add_metric(f"expert_load/{layer}", Mean(loads, made))
    return loads


def _router(x: mtf.Tensor, name: str, dims: Dims, context: Context) -> mtf.Tensor:
    """Computes a router's logits in float32, since rounding could change the experts' order."""
    *stacked, experts = dims
    d_model, deviation = context.dims.d_model, context.hparams[TransformerConfig].initializer_range
    weights = kernel(x.mesh, name, [*stacked, d_model, experts], deviation)
    is_biased = context.hparams[ExpertsConfig].moe_router_bias
    bias = weight(x.mesh, f"{name}/bias", dims, Constant(0.0)) if is_biased else None
    return linear(ops.cast(x, tf.float32), weights, [d_model], bias)


def _scaled(gates: mtf.Tensor, context: Context) -> mtf.Tensor:
    scale = context.hparams[ExpertsConfig].moe_gate_scale
    return gates if scale == 1 else gates * scale


def route(x: mtf.Tensor, context: Context, scales_experts: bool = False) -> Routing:
    """Chooses among `moe_num_experts` for each token, and adds the balance loss and the metrics.

    With `scales_experts`, each expert has a trained factor for its gates, `expert_scale`.
    """
    config = context.hparams[ExpertsConfig]
    dims = [mtf.Dimension("expert_unsplit", count := config.moe_num_experts)]
    groups, logits = _groups(context, count), _router(x, "dense", dims, context)
    scales = weight(x.mesh, "expert_scale", dims, Constant(1.0)) if scales_experts else None
    # The bias has no gradient. It is a weight so that it is frozen, copied and exported like one.
    is_biased = config.moe_scores == "sigmoid"
    bias = weight(x.mesh, "choice_bias", dims, Constant(0.0)) if is_biased else None
    level = _route_level(logits, context, groups, scales=scales, bias=bias)
    loads = _report_loads(level, count, context)
    if bias and context.training and config.moe_balance_rate:
        BiasedLoads(loads, bias)
    experts = [mtf.Dimension("experts", count)]
    return Routing(_scaled(level.gates, context), level.admitted, experts, groups)


def route_normalized(x: mtf.Tensor, context: Context) -> Routing:
    """Routes as Gemma 4 does, whose router applies its own RMS norm to the residual stream."""
    d_model, epsilon = context.dims.d_model, context.hparams[TransformerConfig].norm_epsilon
    scale = weight(x.mesh, "router_scale", [d_model], Constant(1.0))
    x = ops.rms_norm(ops.cast(x, tf.float32), scale, epsilon) * d_model.size**-0.5
    return route(x, context, scales_experts=True)


def route_in_two_levels(x: mtf.Tensor, context: Context) -> Routing:
    """Chooses among `moe_expert_x` teams, and then among each team's `moe_expert_y` experts."""
    config = context.hparams[ExpertsConfig]
    teams, members = config.moe_expert_x, config.moe_expert_y
    if config.moe_scores != "softmax" or config.moe_expert_groups > 1:
        raise MeshformerError(
            "hmoe routes by a softmax at each of its two levels. For moe_scores=sigmoid or "
            "moe_expert_groups, use the layer moe."
        )
    team = mtf.Dimension("expert_x_unsplit", teams)
    member = mtf.Dimension("expert_y_unsplit", members)
    groups = _groups(context, teams, SMALLEST_HMOE_CAPACITY)
    outer = _route_level(_router(x, "dense", [team], context), context, groups)

    # Both levels are routed on the token's own device, so it is sent only to experts that admit it.
    chosen = one_hot_choices(outer.wanted, team)
    logits = _router(x, "dense_1", [team, member], context)
    logits = ops.contract(chosen, logits, [*outer.wanted.shape, member])
    if groups:
        factor = config.moe_capacity_factor_second_level
        capacity = _capacity(groups.capacity, factor, members, SMALLEST_HMOE_CAPACITY)
        groups = dataclasses.replace(groups, capacity=capacity)
    inner = _route_level(logits, context, groups, outer)
    _report_loads(inner, teams * members, context)

    def members_first(choices: tf.Tensor) -> tf.Tensor:
        return tf.where(choices >= 0, choices % members * teams + choices // members, -1)

    # Tensor2Tensor stores these experts as [expert_y, expert_x].
    choices = ops.local(members_first, [inner.admitted], *like(inner.wanted))
    dims = [mtf.Dimension("expert_y", members), mtf.Dimension("expert_x", teams)]
    return Routing(_scaled(inner.gates, context), choices, dims, groups)
