"""Gives each row the keys or values of the whole prompt that its group of rows shares.

`program.shared_prompts` describes such batches, in which each row holds one part of the prompt.
"""

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op, like, to_float32


class _Share(Op):
    def __init__(self, x: mtf.Tensor, group: int, width: int) -> None:
        *leading, length, depth = x.shape.dims
        memory = mtf.Dimension("memory_length", length.size + (group - 1) * width)
        super().__init__("share_prompt", [x], [([*leading, memory, depth], x.dtype)], [length])
        self.group, self.width = group, width

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [_ShareGradient(dy, self).output]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        def share(x: tf.Tensor) -> tf.Tensor:
            *batch, heads, _, depth = x.shape
            slices, own = tf.split(x, [self.width, -1], -2)
            slices = tf.reshape(slices, [-1, self.group, heads, self.width, depth])
            prompt = tf.repeat(tf.transpose(slices, [0, 2, 1, 3, 4]), self.group, 0)
            return tf.concat([tf.reshape(prompt, [*batch, heads, -1, depth]), own], -2)

        return on.map(share, x)


class _ShareGradient(Op):
    def __init__(self, dy: mtf.Tensor, forward: _Share) -> None:
        super().__init__("share_prompt_gradient", [dy], [like(forward.inputs[0])])
        self._group, self._width = forward.group, forward.width

    def compute(self, on: Devices, dy: LaidOut) -> LaidOut:
        def collect(dy: tf.Tensor) -> tf.Tensor:
            (*batch, heads, _, depth), group, width = dy.shape, self._group, self._width
            prompt, own = tf.split(dy, [group * width, -1], -2)
            copies = tf.reshape(to_float32(prompt), [-1, group, heads, group, width, depth])
            slices = tf.transpose(tf.cast(tf.reduce_sum(copies, 1), dy.dtype), [0, 2, 1, 3, 4])
            return tf.concat([tf.reshape(slices, [*batch, heads, width, depth]), own], -2)

        return on.map(collect, dy)


def with_shared_prompt(x: mtf.Tensor, group: int, width: int) -> mtf.Tensor:
    """Replaces the first `width` positions of each row by those of its whole group, concatenated.

    `x` is [batch..., heads, length, d_kv], and a group is `group` neighbouring rows. The result is
    longer by `(group - 1) * width` positions. Each device must hold whole groups.
    """
    return _Share(x, group, width).output
