"""Replaces each loop's operations with one object, which lowers them as the loop's body."""

from collections.abc import Sequence

from meshformer.compat import mtf
from meshformer.compiler.loops import Loop
from meshformer.compiler.pipeline import Pipeline, Tapes
from meshformer.compiler.schedule import users_of
from meshformer.ops.loop import End, Sum, loops_of


def nest_loops(operations: Sequence[mtf.Operation]) -> list[mtf.Operation | Loop]:
    users, loops = users_of(operations), {loop[-1]: loop for loop in loops_of(operations)}
    tapes = Tapes({op for loop in loops.values() for op in loop})
    nested: list[mtf.Operation | Loop] = []
    for op in operations:
        if isinstance(op, End):
            is_staged = op.blocks.stages > 1
            nested.append(
                Pipeline(loops[op], users, tapes) if is_staged else Loop(loops[op], users)
            )
        elif op not in tapes.inside and not isinstance(op, Sum):
            nested.append(op)
    return nested
