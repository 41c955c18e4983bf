"""The frequencies of rotary positions (RoPE), and their scaling for a longer context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshformer.compat import mtf, tf
from meshformer.config.rope import ORIGINAL_CONTEXT, check_scaling, longest_short_text
from meshformer.errors import MeshformerError
from meshformer.io.units import counted
from meshformer.ops.base import like, local, to_float32


def _ramp(x: float, start: float, end: float) -> float:
    return min(1.0, max(0.0, (x - start) / ((end - start) or 0.001)))


def _yarn_shares(d_kv: int, theta: float, scaling: Mapping[str, Any]) -> list[float]:
    """Returns how much of YaRN's slowing applies to each frequency, from 0 to 1."""

    def pair_that_turns(times: float) -> float:
        return d_kv / 2 * math.log(scaling[ORIGINAL_CONTEXT] / (2 * math.pi * times), theta)

    start = pair_that_turns(scaling.get("beta_fast", 32))
    end = pair_that_turns(scaling.get("beta_slow", 1))
    if str(scaling.get("truncate")).lower() != "false":
        start, end = math.floor(start), math.ceil(end)
    return [_ramp(pair, max(start, 0), min(end, d_kv - 1)) for pair in range(d_kv // 2)]


def _yarn_amplitude(scaling: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if "mscale" in scaling and "mscale_all_dim" in scaling:
        usual = (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    else:
        usual = 1 + growth
    return scaling.get("attention_factor", usual)


def _longrope(
    plain: list[float], scaling: Mapping[str, Any], is_long: bool
) -> tuple[list[float], float]:
    name = "long_factor" if is_long else "short_factor"
    if len(scaling[name]) != len(plain):
        raise MeshformerError(
            f"rope_scaling's {name} has {counted(len(scaling[name]), 'number')}, and it needs one "
            f"for each of the {counted(len(plain), 'pair')} of a head's entries that are rotated."
        )
    usual = math.sqrt(1 + math.log(max(scaling["factor"], 1), scaling[ORIGINAL_CONTEXT]))
    scaled = [x / factor for x, factor in zip(plain, scaling[name], strict=True)]
    return scaled, scaling.get("attention_factor", usual)


def frequencies(
    d_kv: int, theta: float, scaling: Mapping[str, Any], is_long: bool = False
) -> tuple[list[float], float]:
    """Returns each pair of entries' angle per position, and a factor for queries and keys.

    `linear` scaling divides all frequencies by `factor`. `llama3` and `yarn` divide the low ones,
    leave the high ones, and interpolate between. `proportional` sets the lowest to zero. `longrope`
    lists a divisor for each frequency, and `is_long` chooses the list for long texts.
    """
    check_scaling(scaling)
    plain, kind = [theta ** (-i / d_kv) for i in range(0, d_kv, 2)], scaling.get("rope_type")
    if kind == "longrope":
        return _longrope(plain, scaling, is_long)
    if kind == "proportional":
        turning = int(scaling["partial_rotary_factor"] * d_kv // 2)
        plain = [x if pair < turning else 0.0 for pair, x in enumerate(plain)]
    if kind == "llama3":
        ends = scaling["high_freq_factor"], scaling["low_freq_factor"]
        shares = [_ramp(scaling[ORIGINAL_CONTEXT] * x / (2 * math.pi), *ends) for x in plain]
    else:
        shares = _yarn_shares(d_kv, theta, scaling) if kind == "yarn" else [1.0] * len(plain)
    slowing = 1 - 1 / scaling.get("factor", 1)
    scaled = [x * (1 - share * slowing) for x, share in zip(plain, shares, strict=True)]
    return scaled, _yarn_amplitude(scaling) if kind == "yarn" else 1.0


def rotary_tables(
    position: mtf.Tensor,
    d_kv: mtf.Dimension,
    theta: float,
    scaling: dict[str, Any] | None = None,
    text_length: mtf.Tensor | None = None,
) -> list[mtf.Tensor]:
    """Returns the cosines and signed sines with which `ops.rotate` rotates a head.

    Entry i is paired with entry i + d_kv / 2. Only LongRoPE needs `text_length`, which is that of
    `Tokens`.
    """
    scaling = scaling or {}
    speeds, amplitude = frequencies(d_kv.size, theta, scaling)
    longest_short, inputs = longest_short_text(scaling), [position]
    if longest_short:
        if text_length is None:
            raise MeshformerError(
                "rope_scaling of the type longrope depends on each text's length, which this layer "
                "or model does not give. Choose another type."
            )
        inputs.append(text_length)

    def signed(speeds: list[float]) -> np.ndarray:
        return np.concatenate([np.negative(speeds), speeds]).astype(np.float32)

    def angles(position: tf.Tensor, length: tf.Tensor | None = None) -> tf.Tensor:
        chosen = signed(speeds)
        if length is not None:
            slower, _ = frequencies(d_kv.size, theta, scaling, is_long=True)
            chosen = tf.where(length[..., None] > longest_short, signed(slower), chosen)
        return to_float32(position)[..., None] * chosen

    rows = max((x.shape.dims for x in inputs), key=len)
    angle = local(angles, inputs, [*rows, d_kv], tf.float32)
    tables = [local(fn, [angle], *like(angle)) for fn in (tf.cos, tf.sin)]
    return tables if amplitude == 1 else [table * amplitude for table in tables]
