"""The custom call that dropless experts leave in a program for an accelerator."""

from typing import NamedTuple


class GroupedProduct(NamedTuple):
    """Multiplies each group of the rows of x [rows, depth] by a matrix of its own.

    The operands are x, the matrices [groups, depth, width], and the sizes of the groups. The groups
    are consecutive, from the first row on. Any rows after the last group give zeros.

    With `is_gradient`, the second operand is dy [rows, width], and the result is the float32
    gradient of the matrices.
    """

    dtype: str
    rows: int
    groups: int
    depth: int
    width: int
    is_gradient: bool

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.depth * self.width
