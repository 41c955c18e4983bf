"""Which source each row of a mixture comes from."""

from collections.abc import Sequence
from fractions import Fraction


class Interleaving:
    """The first source takes its share of all rows, evenly spaced; the next, of those left.

    The sums are exact, so any row's place in its source is known without the rows before it.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self._shares = [x and x / sum(weights[place:]) for place, x in enumerate(weights)]

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` each source gives."""
        counts = []
        for share in self._shares:
            counts.append(
                (2 * rows * share.numerator + share.denominator) // (2 * share.denominator)
            )
            rows -= counts[-1]
        return counts

    def place(self, row: int) -> tuple[int, int]:
        """The source of a row, and how many rows that source has given before it."""
        steps = enumerate(zip(self.counts(row), self.counts(row + 1), strict=True))
        return next((source, before) for source, (before, after) in steps if after > before)
