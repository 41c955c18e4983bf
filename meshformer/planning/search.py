"""Finds the fastest layouts that fit: sketches all the legal ones, and traces the best few."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from meshformer.compiler import Compiler
from meshformer.compiler.step_graph import StepGraph
from meshformer.config.errors import MeshformerError
from meshformer.config.hparams import HParams
from meshformer.config.mesh import MAX_DEVICES, MeshSpec, join_pairs, parse_mesh_shape
from meshformer.models.base import MtfModel
from meshformer.planning.cost_model import CostModel, OpCost, measure_op_costs
from meshformer.planning.costs import Choice, Plan, make_plan, training_step
from meshformer.planning.hardware import Hardware
from meshformer.planning.layouts import Layouts
from meshformer.program.shapes import mesh_spec

FINALISTS = 5
# The fastest layouts, and as many of the smallest, are also tried with the ways to save memory.
_SHORTLIST = 24
# Layouts that a sketch finds this much slower than a finalist that fits are not traced.
_HOPELESS = 1.5


class _Candidate(NamedTuple):
    seconds: float
    memory: float
    choice: Choice


class _Search:
    def __init__(self, hparams: HParams, model_class: type[MtfModel], hardware: Hardware) -> None:
        self._hparams, self._model_class, self._hardware = hparams, model_class, hardware
        self._scratch = hparams.copy()
        self._op_costs: dict[str, OpCost] = {}
        self._cost_models: dict[tuple[bool, int, bool], CostModel] = {}

    def step(self, choice: Choice) -> StepGraph:
        return training_step(Compiler(choice.applied(self._hparams), self._model_class))

    def mesh(self, choice: Choice) -> MeshSpec:
        return mesh_spec(self._scratch.update(**choice._asdict()))

    def learn(self, choices: list[Choice]) -> None:
        """From the layout with the fewest rows and whole sequences, whose trace is the shortest."""

        def brevity(choice: Choice) -> tuple[int, int]:
            mesh = self.mesh(choice)
            return mesh.parts("length"), -mesh.parts("batch", "outer_batch", "inner_batch")

        briefest = min(choices, key=brevity)
        try:
            self._op_costs = measure_op_costs(self.step(briefest))
        except MeshformerError:
            self._op_costs = measure_op_costs(self.step(briefest._replace(layout="")))

    def estimated(self, choices: Iterable[Choice]) -> list[_Candidate]:
        """Fastest first. Those whose graph cannot be built are left out."""
        candidates, half = [], self._hparams.activation_dtype != "float32"
        for choice in choices:
            try:
                mesh = self.mesh(choice)
                key = bool(mesh.storage), choice.num_microbatches, choice.recompute_grads
                if key not in self._cost_models:
                    self._cost_models[key] = CostModel(self.step(choice), self._op_costs, key[1])
            except MeshformerError:
                continue
            seconds, memory = self._cost_models[key].estimate(mesh, self._hardware, half)
            candidates.append(_Candidate(seconds, memory, choice))
        return sorted(candidates)

    def savings(self, choice: Choice, layouts: Layouts) -> Iterator[Choice]:
        """A layout with each storage layout, number of microbatches, and recomputation."""
        mesh, hparams = self.mesh(choice), self._hparams
        rows = (
            hparams.batch_size
            // Compiler(choice.applied(hparams), self._model_class).shapes.row_multiple
        )
        counts = sorted({n for k in range(25) for n in (2**k, rows >> k) if n and rows % n == 0})
        if hparams.stateful:
            counts = [1]
        storage = ["", *layouts.storage(mesh.axes, mesh.layout)]
        for options in itertools.product(storage, counts, (False, True)):
            yield Choice(choice.mesh_shape, choice.layout, *options)

    def identity(self, choice: Choice) -> tuple:
        """The same for choices that differ only in the order of axes or in how they save memory."""
        mesh = self.mesh(choice)
        return tuple(sorted((dim, mesh.axes[axis]) for dim, axis in mesh.layout.items()))

    def traced(self, candidates: list[_Candidate]) -> list[Plan]:
        """Plans that fit, fastest first, and then the others, smallest first."""
        plans: list[Plan] = []
        refusal = MeshformerError("no layout is legal on this mesh.")
        # What the sketches have missed of the memory of plans that did not fit.
        correction, fastest = 1.0, float("inf")
        left = list(candidates)
        while left and len(plans) < FINALISTS + 2 * (fastest == float("inf")):
            fitting = (c for c in left if c.memory * correction <= self._hardware.memory)
            hopeful = next(fitting, None)
            candidate = hopeful or min(left, key=lambda c: c.memory)
            if candidate.seconds > _HOPELESS * fastest or (not hopeful and len(plans) > 1):
                break
            left.remove(candidate)
            try:
                hparams = candidate.choice.applied(self._hparams)
                plan = make_plan(hparams, self._model_class, self._hardware)
            except MeshformerError as error:
                refusal = error
                continue
            plans.append(plan)
            if plan.missing:
                correction = max(correction, plan.memory.peak / candidate.memory)
            else:
                fastest = min(fastest, candidate.seconds)
                done = self.identity(candidate.choice)
                left = [other for other in left if self.identity(other.choice) != done]
        if not plans:
            raise refusal
        return sorted(plans, key=lambda plan: (plan.missing, plan.seconds))


def legal_layouts(hparams: HParams, model_class: type[MtfModel]) -> list[str]:
    """Those on `hparams.mesh_shape`, of the dimensions that are large enough to matter."""
    unsplit = Choice("", "", "", hparams.num_microbatches).applied(hparams)
    layouts = Layouts(training_step(Compiler(unsplit, model_class)))
    return [
        join_pairs(layout.items()) for layout in layouts.on(parse_mesh_shape(hparams.mesh_shape))
    ]


def rank_layouts(hparams: HParams, model_class: type[MtfModel], hardware: Hardware) -> list[Plan]:
    """The best layouts for `hparams.mesh_shape`. No other hparam changes."""
    search, given = _Search(hparams, model_class, hardware), Choice.of(hparams)
    # A mistake in the other hparams is reported as it is, and not as a want of layouts.
    search.step(given._replace(layout=""))
    choices = [given._replace(layout=layout) for layout in legal_layouts(hparams, model_class)]
    search.learn([choice._replace(storage_layout="") for choice in choices])
    return search.traced(search.estimated(choices))


def rank_meshes(
    hparams: HParams, model_class: type[MtfModel], hardware: Hardware, devices: int
) -> list[Plan]:
    """The best ways to use `devices`, whatever `hparams` say of the mesh."""
    if not 1 <= devices <= MAX_DEVICES:
        raise MeshformerError(f"a mesh has 1 to {MAX_DEVICES:,} devices, not {devices:,}.")
    search = _Search(hparams, model_class, hardware)
    layouts = Layouts(search.step(Choice("", "")))
    choices = list(layouts.over(devices))
    search.learn(choices)
    distinct: dict[tuple, _Candidate] = {}
    for candidate in search.estimated(choices):
        distinct.setdefault(search.identity(candidate.choice), candidate)
    plain = list(distinct.values())
    shortlist = plain[:_SHORTLIST] + sorted(plain, key=lambda c: c.memory)[:_SHORTLIST]
    saving = [choice for c in shortlist for choice in search.savings(c.choice, layouts)]
    return search.traced(sorted({*plain, *search.estimated(saving)}))
