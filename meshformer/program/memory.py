"""Refuses a model or a step that needs several times a device's memory, before allocating it."""

from meshformer.errors import TooLargeError
from meshformer.io.units import in_bytes

# Estimates are rough and a machine may swap, so anything up to this multiple of the memory is
# tried.
MARGIN = 3


def require_memory(needed: float, memory: float, what: str, remedy: str) -> None:
    if needed > MARGIN * memory:
        raise TooLargeError(
            f"{what} would take about {in_bytes(needed)} on each device, which has "
            f"{in_bytes(memory)}. {remedy}; `meshformer plan --devices=N` finds a mesh that fits."
        )
