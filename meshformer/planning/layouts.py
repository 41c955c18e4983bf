"""The layouts, storage layouts and mesh shapes that a model's graph allows."""

import collections
import itertools
import math
from collections.abc import Iterator

from meshformer.compat import mtf
from meshformer.config.mesh import LAYERS_DIM, join_pairs
from meshformer.planning.costs import Choice
from meshformer.planning.terms import StepTerms

MAX_SEARCHED_AXES = 3
MAX_SEARCHED_DIMS = 8
# A dimension is worth splitting if its tensors are this share of the weights or of all tensors.
# It is small, since an axis of many devices would repeat that share on each of them.
_LEAST_SHARE = 0.002
# Any dimension is worth a storage rule that saves this share of a device's part of all weights.
_LEAST_REPEATED = 0.05


def _shares(terms: StepTerms, tensors: list[mtf.Tensor]) -> dict[tuple[str, ...], float]:
    """For each list of dimensions, the share of all elements that lies in tensors of those."""
    sizes: collections.Counter[tuple[str, ...]] = collections.Counter()
    for x in tensors:
        sizes[tuple(x.shape.dimension_names)] += x.size * terms.blocks(x.operation)
    total = sizes.total()
    return {dims: size / total for dims, size in sizes.items()}


def _by_dimension(shares: dict[tuple[str, ...], float]) -> collections.Counter[str]:
    totals: collections.Counter[str] = collections.Counter()
    for dims, share in shares.items():
        totals.update(dict.fromkeys(dims, share))
    return totals


class Layouts:
    """Dimensions may share an axis if no operation has both, and need sizes that it divides.

    A pipeline's stages times its rounds must divide `blocks`.
    """

    def __init__(self, terms: StepTerms, blocks: int) -> None:
        step, self.blocks = terms.step, blocks
        self._sizes: dict[str, int] = collections.defaultdict(int)
        self._clashes: set[tuple[str, str]] = set()
        # Memory heads follow the heads by themselves.
        whole = {"memory_heads", "global_memory_heads"}
        for op in step.graph.operations:
            whole |= op.unsplittable_dims
            for x in op.outputs:
                self._clashes.update(itertools.permutations(x.shape.dimension_names, 2))
                for name, size in x.shape.dims:
                    self._sizes[name] = math.gcd(self._sizes[name], size)

        self._weights = _shares(terms, [weight.value for weight in step.graph.trainable_variables])
        shares = _by_dimension(self._weights)
        self._weight_dims = [dim for dim, _ in shares.most_common()]
        tensors = [x for op in terms.operations for x in op.outputs]
        shares.update(_by_dimension(_shares(terms, tensors)))
        self.dims = [
            dim
            for dim, share in shares.most_common()
            if dim not in whole and share >= _LEAST_SHARE and self._sizes[dim] > 1
        ][:MAX_SEARCHED_DIMS]

    def _fits(self, dim: str, layout: dict[str, str], axis: str, size: int) -> bool:
        clashes = any((dim, other) in self._clashes for other in layout if layout[other] == axis)
        return size > 1 and self._sizes[dim] % size == 0 and not clashes

    def _unstaged(self, axes: dict[str, int]) -> list[dict[str, str]]:
        layouts: list[dict[str, str]] = [{}]
        for dim in sorted(self.dims):
            layouts += [
                layout | {dim: axis}
                for layout in layouts
                for axis, size in axes.items()
                if self._fits(dim, layout, axis, size)
            ]
        return layouts

    def on(self, axes: dict[str, int]) -> list[dict[str, str]]:
        """Every legal layout on a mesh, the empty one first."""
        layouts = self._unstaged(axes)
        for axis, size in axes.items():
            if size > 1 and self.blocks % size == 0:
                others = self._unstaged({name: n for name, n in axes.items() if name != axis})
                layouts += [{LAYERS_DIM: axis} | layout for layout in others]
        return layouts

    def _is_thorough(self, layout: dict[str, str], axes: dict[str, int]) -> bool:
        """Whether each axis that splits weights splits all that it could."""
        shared = {axis for dim, axis in layout.items() if dim in self._weight_dims}
        left = [dim for dim in self.dims if dim not in layout]
        return not any(self._fits(dim, layout, axis, axes[axis]) for dim in left for axis in shared)

    def over(self, devices: int) -> Iterator[Choice]:
        """Every mesh of `devices` with its layouts. Only the first axis may split nothing.

        The axes that suffer least from crossing hosts come first: a pipeline's, then the batch's.
        """
        for stages in (
            n for n in range(1, self.blocks + 1) if math.gcd(self.blocks, devices) % n == 0
        ):
            stage = [("stage", stages)] if stages > 1 else []
            stage_rules = [(LAYERS_DIM, "stage")] if stages > 1 else []
            for sizes in _factorings(devices // stages, MAX_SEARCHED_AXES - len(stage)):
                axes = {str(index): size for index, size in enumerate(sizes)}
                for layout in self._unstaged(axes):
                    uses_all = set(layout.values()) >= axes.keys() - {"0"}
                    is_in_order = layout.get("batch", "0") == "0" or "0" not in layout.values()
                    if uses_all and is_in_order and self._is_thorough(layout, axes):
                        names = _axis_names(axes, layout)
                        rules = [(dim, names[axis]) for dim, axis in layout.items()]
                        yield Choice(
                            join_pairs(stage + [(names[axis], n) for axis, n in axes.items()]),
                            join_pairs(stage_rules + rules),
                        )

    def storage(self, axes: dict[str, int], layout: dict[str, str]) -> Iterator[str]:
        """For each axis, few rules that split the weights which it would otherwise repeat."""
        for axis, size in axes.items():
            if axis == layout.get(LAYERS_DIM):
                continue
            left = {w: n for w, n in self._weights.items() if axis not in map(layout.get, w)}
            rules = []
            for dim in dict.fromkeys([*self.dims, *self._weight_dims]):
                share = sum(n for weight, n in left.items() if dim in weight)
                # Storage can also split a dimension that operations need whole, such as a latent.
                matters = share > 0 if dim in self.dims else share * size >= _LEAST_REPEATED
                if matters and dim not in layout and self._sizes[dim] % size == 0:
                    rules.append((dim, axis))
                    left = {weight: n for weight, n in left.items() if dim not in weight}
            if rules:
                yield join_pairs(rules)


def _factorings(number: int, most: int) -> Iterator[tuple[int, ...]]:
    """Splits `number` into up to `most` factors. Their order decides which stays inside a host."""
    if number == 1:
        yield ()
    elif most:
        for first in range(number, 1, -1):
            if number % first == 0:
                yield from ((first, *rest) for rest in _factorings(number // first, most - 1))


def _axis_names(axes: dict[str, int], layout: dict[str, str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for axis in axes:
        dims = [dim for dim in layout if layout[dim] == axis] or ["idle"]
        name = "batch" if "batch" in dims else dims[0] if len(dims) == 1 else "model"
        names[axis] = name + axis if name in names.values() else name
    return names
