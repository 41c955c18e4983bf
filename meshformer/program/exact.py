"""The rule by which exact mode makes a sum the same in any order.

Each factor is first rounded to a grid, which its largest magnitude along the summed axes sets. The
grid is coarse enough that every product, and every partial sum of the products, fits into the 53
bits of a float64. No addition then rounds, so neither the order of the terms nor the way in which
they are divided among devices can change the result.
"""

# The exponent bits of a float32. Masking with them rounds its magnitude down to a power of two.
EXPONENT_MASK = 0x7F800000
# The smallest normal float32, which stands for the largest magnitude of a row of zeros.
LEAST_SCALE = 2.0**-126
# The name given to TensorFlow ops whose float64 terms are on a grid. Exact mode refuses any other
# sum of floats.
ON_GRID = "on_grid"

# The bits kept of the two factors of a product whose first factor is like a probability: it has a
# few large entries, and very many small ones that matter in total. That factor's grid is set by the
# sum of its magnitudes, which rounding at most doubles. This bounds the result for any number of
# terms.
PEAKED_BITS = 31, 21

_FLOAT64_BITS = 53
# A sum of one factor counts as having at least this many terms, so that zeros which pad a row or a
# batch do not change its grid.
_LEAST_TERMS = 2**20


def grid_bits(terms: int, factors: int) -> int:
    """Returns the bits to keep of each factor, in a sum of `terms` products of `factors` each."""
    terms = max(terms, _LEAST_TERMS if factors == 1 else 1)
    return (_FLOAT64_BITS - (terms - 1).bit_length()) // factors


def shift_of(bits: int) -> float:
    """Returns the c for which `(x + c * scale) - c * scale` rounds a float64 to `bits` bits."""
    return 1.5 * 2.0 ** (_FLOAT64_BITS - bits)
