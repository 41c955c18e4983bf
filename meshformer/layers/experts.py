"""Mixtures of experts, with one level of routing or two."""

from meshformer import ops
from meshformer.compat import mtf, tf1
from meshformer.config.groups import ExpertsConfig, LoraConfig, TransformerConfig
from meshformer.config.registry import LAYERS
from meshformer.errors import MeshformerError
from meshformer.layers.context import Context, repeatable
from meshformer.layers.feed_forward import GATES
from meshformer.layers.projection import dense
from meshformer.layers.routing import Routing, one_hot_choices, route, route_in_two_levels
from meshformer.layers.weights import kernel, weight
from meshformer.ops.activation import Activation, ClampedSwiglu
from meshformer.ops.exact_experts import apply_exact_experts
from meshformer.ops.expert_kernels import Projection, parts_of
from meshformer.ops.graph import graph_state
from meshformer.program.initializers import Constant


def _activation(context: Context) -> Activation:
    config, name = context.hparams[ExpertsConfig], context.hparams[TransformerConfig].activation
    if not config.moe_swiglu_limit:
        return GATES.get(name, name)
    if name != "swiglu":
        raise MeshformerError(
            f"moe_swiglu_limit needs activation=swiglu, but activation is {name}."
        )
    return ClampedSwiglu(config.moe_swiglu_limit, config.moe_swiglu_alpha)


def _output_bias(routing: Routing, name: str, context: Context) -> mtf.Tensor:
    """Returns, for each token, the gate-weighted sum of its chosen experts' output biases.

    Every device holds the biases of all experts, so this needs no exchange of tokens.
    """
    experts = mtf.Dimension("expert_unsplit", mtf.Shape(list(routing.experts)).size)
    bias = weight(context.mesh, f"{name}/bias", [experts, context.dims.d_model], Constant(0.0))
    tokens = context.tokens.real.shape.dims
    chosen = one_hot_choices(routing.choices, experts)
    gates = ops.contract(routing.gates, chosen, [*tokens, experts])
    return ops.contract(gates, bias, [*tokens, context.dims.d_model])


def routed_experts(
    x: mtf.Tensor, routing: Routing, context: Context, name: str = "x"
) -> mtf.Tensor:
    """Returns, for each token, the gate-weighted sum of its chosen experts' outputs."""
    config, model = context.hparams[ExpertsConfig], context.hparams[TransformerConfig]
    mesh, experts, d_model = x.mesh, routing.experts, context.dims.d_model
    hidden = mtf.Dimension("expert_hidden", config.moe_hidden_size)

    def projection(suffix: str, target: str, old: mtf.Dimension, new: mtf.Dimension) -> Projection:
        matrix = kernel(mesh, name + suffix, [*experts, old, new], model.initializer_range)
        bias = a = b = None
        if config.moe_expert_bias and new == hidden:
            bias = weight(mesh, f"{name}{suffix}/bias", [*experts, new], Constant(0.0))
        if adapter := context.adapter(target):
            a, b = adapter.matrices(mesh, [old], [new], experts)
            b *= adapter.scale
        return Projection(matrix, bias, a, b).map(lambda part: ops.cast(part, x.dtype))

    ups = [projection("0", "expert_wi", d_model, hidden)]
    if model.activation in GATES:
        ups.append(projection("0_linear", "expert_wi_linear", d_model, hidden))
    down, activation = projection("1", "expert_wo", hidden, d_model), _activation(context)
    inputs = x, routing.gates, routing.choices
    # Only the dropless operation supports biases and adapters. It skips dropped choices, so it also
    # serves layers that have a capacity.
    is_plain = len(parts_of([down, *ups])) == 1 + len(ups)
    if graph_state(x.graph).exact:
        y = apply_exact_experts(*inputs, ups, down, activation)
    elif routing.groups and is_plain and not config.moe_dropless:
        kernels = [up.kernel for up in ups]
        y = ops.apply_experts(*inputs, kernels, down.kernel, activation, routing.groups)
    else:
        y = ops.apply_grouped_experts(*inputs, ups, down, activation)
    if config.moe_expert_bias:
        y += ops.cast(_output_bias(routing, f"{name}1", context), y.dtype)
    return y


def shared_experts(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Applies the experts that every token goes through, as one wide feed-forward network."""
    config, model = context.hparams[ExpertsConfig], context.hparams[TransformerConfig]
    d_model, width = context.dims.d_model, config.moe_shared_hidden_size or config.moe_hidden_size
    hidden = mtf.Dimension("expert_hidden", config.moe_shared_experts * width)

    def project(x: mtf.Tensor, reduced: mtf.Dimension, new: mtf.Dimension, name: str) -> mtf.Tensor:
        adapter = (
            context.adapter(name) if context.hparams[LoraConfig].lora_experts != "none" else None
        )
        return dense(x, reduced, new, name, deviation=model.initializer_range, adapter=adapter)

    with tf1.variable_scope("shared"):
        names = ["wi", "wi_linear"] if model.activation in GATES else ["wi"]
        parts = [project(x, d_model, hidden, name) for name in names]
        y = ops.activate(GATES.get(model.activation, model.activation), *parts)
        if config.moe_shared_gate:
            # Gating before the last product lets its all-reduce merge with that of the routed
            # experts.
            logit = project(x, d_model, mtf.Dimension("shared_gate", 1), "shared_gate")
            y *= mtf.sigmoid(mtf.reduce_sum(logit, reduced_dim=logit.shape[-1]))
        return project(y, hidden, d_model, "wo")


def _with_shared(y: mtf.Tensor, x: mtf.Tensor, context: Context) -> mtf.Tensor:
    if not context.hparams[ExpertsConfig].moe_shared_experts:
        return y
    return y + shared_experts(x, context)


@LAYERS.register("moe_1d")
@LAYERS.register
@repeatable
def moe(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """A mixture of `moe_num_experts` experts, among which a router chooses for each token."""
    return _with_shared(routed_experts(x, route(x, context), context), x, context)


@LAYERS.register("moe_2d")
@LAYERS.register
@repeatable
def hmoe(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """A hierarchical mixture of experts, with two levels of routing.

    One router chooses among `moe_expert_x` teams. Each team has a router of its own, which chooses
    among the team's `moe_expert_y` experts.
    """
    y = routed_experts(x, route_in_two_levels(x, context), context, "expert")
    return _with_shared(y, x, context)
