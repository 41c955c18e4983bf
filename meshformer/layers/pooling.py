"""Averages keys and values over runs of positions, for `compressed_att`."""

from meshformer.compat import mtf, tf
from meshformer.layers.context import Tokens
from meshformer.layers.mixing import times


class Runs:
    """Divides each example into runs of `size` positions, counted from the example's start.

    A row is also divided into *stretches* of `size` positions, counted from the row's start. In a
    packed row a run may lie anywhere, but the ends of two runs are at least `size` apart. So at
    most one run ends in the i-th stretch, and that run becomes key i.
    """

    def __init__(self, tokens: Tokens, size: int) -> None:
        self._tokens, self._run = tokens, mtf.Dimension("run", size)
        self._ends = None
        if tokens.segment is not None:
            self._ends = mtf.cwise(
                lambda position: tf.cast(position % size == size - 1, tf.int32), [tokens.position]
            )

    def _stretches(self, x: mtf.Tensor, axis: int) -> mtf.Tensor:
        """Pads the length axis `axis`, and reshapes it to [stretches, size]."""
        dims, size = x.shape.dims, self._run.size
        length = dims[axis]
        if missing := -length.size % size:
            x = mtf.pad(x, [0, missing], length.name)
        at = dims.index(length)
        keys = mtf.Dimension(length.name, (length.size + missing) // size)
        return mtf.reshape(x, [*dims[:at], keys, self._run, *dims[at + 1 :]])

    def means(self, x: mtf.Tensor) -> mtf.Tensor:
        """Averages [batch..., heads, length, d_kv] over each run, to one entry for each stretch."""
        if self._ends is not None:
            earlier = (mtf.shift(x, i, x.shape[-2], wrap=False) for i in range(1, self._run.size))
            x = times(sum(earlier, x), self._ends)
        return mtf.reduce_mean(self._stretches(x, -2), reduced_dim=self._run)

    def key_segment(self) -> mtf.Tensor | None:
        """Returns the segment of each pooled key, which is that of its run's last token."""
        segment = self._tokens.key_segment
        if segment is None:
            return None
        if self._ends is None:
            return mtf.reduce_min(self._stretches(segment, -1), reduced_dim=self._run)
        return mtf.reduce_sum(self._stretches(segment * self._ends, -1), reduced_dim=self._run)

    def query_position(self) -> mtf.Tensor | None:
        """Returns the queries' positions for the causal mask, or None if rows are not packed.

        Attention takes a key to be at the end of its stretch, which may be later than the end of
        its run. The queries of that example are moved forward by the same distance.
        """
        if self._ends is None:
            return None
        position = self._tokens.position
        index = mtf.range(position.mesh, position.shape[-1], tf.int32)
        return mtf.mod(position - index, self._run.size) + index
