"""Finds the fastest layouts that fit: estimates all legal ones, and lowers the best few."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from meshformer.compiler import Compiler
from meshformer.config.groups import BatchConfig, MeshConfig, PrecisionConfig, TransformerConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import LAYERS_DIM, MAX_DEVICES, MeshSpec, join_pairs, parse_mesh_shape
from meshformer.config.options import Origin
from meshformer.errors import MeshformerError
from meshformer.io.units import counted
from meshformer.models.base import MtfModel
from meshformer.planning.costs import (
    Choice,
    Plan,
    compiler_for,
    make_plan,
    step_terms,
    training_step,
)
from meshformer.planning.estimator import Estimator
from meshformer.planning.hardware import Hardware
from meshformer.planning.layouts import Layouts
from meshformer.planning.op_costs import LoweredStep, OpCost
from meshformer.planning.terms import Split, StepTerms
from meshformer.planning.traffic import Traffic, step_time
from meshformer.program import Target
from meshformer.program.shapes import BATCH_DIMS, BatchShapes, mesh_spec

# How many layouts that fit are lowered, for their exact FLOPs and collectives.
FINALISTS = 3
# For each number of stages, this many of the fastest layouts are also tried with the ways to save
# memory, and so is each that is smaller than all faster ones.
_SHORTLIST = 6
# Layouts that are estimated to be this much slower than a finalist that fits are not lowered.
_HOPELESS = 1.3
_ROUNDS = (1, 2, 4)

# Is told how far a search has come, from 0 to 1, and what it does next.
Progress = Callable[[float, str], None]


class _Candidate(NamedTuple):
    seconds: float
    memory: float
    choice: Choice


def _unsplit_step(hparams: HParams, model_class: type[MtfModel], choice: Choice) -> StepTerms:
    """The whole batch without a pipeline, and with equal blocks as a loop."""
    plain = (
        choice._replace(layout="", num_microbatches=1)
        .applied(hparams)
        .assign(Origin.DERIVED, scan_layers=True)
    )
    return step_terms(Compiler(plain, model_class, Target("xla")))


def _pipeline_blocks(hparams: HParams, model_class: type[MtfModel], terms: StepTerms) -> int:
    """Into how many equal blocks a pipeline can cut the model, which is 1 if it cannot have one."""
    blocks = math.gcd(*map(terms.blocks, terms.loops))
    if blocks < 2 or hparams[MeshConfig].mesh_impl == "placement":
        return 1
    # A loop may leave out layers, such as DeepSeek-V3's first ones, and a pipeline may not.
    staged = Choice(f"stage:{blocks}", f"{LAYERS_DIM}:stage").applied(hparams)
    try:
        training_step(Compiler(staged, model_class, Target("xla")))
    except MeshformerError:
        return 1
    return blocks


def _layouts(hparams: HParams, model_class: type[MtfModel]) -> Layouts:
    terms = _unsplit_step(hparams, model_class, Choice("", ""))
    return Layouts(terms, _pipeline_blocks(hparams, model_class, terms))


class _Search:
    def __init__(
        self,
        hparams: HParams,
        model_class: type[MtfModel],
        hardware: Hardware,
        progress: Progress | None,
    ) -> None:
        self._hparams, self._model_class, self._hardware = hparams, model_class, hardware
        self.progress = progress or (lambda share, text: None)
        self._scratch = hparams.copy()
        self._target = compiler_for(hparams, model_class, hardware).target
        self._op_costs: dict[str, OpCost] = {}
        self._estimators: dict[tuple[bool, bool], tuple[Estimator, Traffic]] = {}
        self._meshes: dict[tuple, MeshSpec] = {}

    def step(self, choice: Choice) -> StepTerms:
        hparams = choice.applied(self._hparams)
        return step_terms(compiler_for(hparams, self._model_class, self._hardware))

    def _settings(self, choice: Choice) -> HParams:
        return self._scratch.assign(
            Origin.DERIVED, **dict(zip(choice._fields[:4], choice, strict=False))
        )

    def mesh(self, choice: Choice) -> MeshSpec:
        if choice[:4] not in self._meshes:
            self._meshes[choice[:4]] = mesh_spec(self._settings(choice))
        return self._meshes[choice[:4]]

    def microbatches(self, choice: Choice) -> list[int]:
        """The numbers of microbatches that are worth trying, from the smallest up."""
        multiple = BatchShapes(self._settings(choice._replace(num_microbatches=1))).row_multiple
        rows = (
            1
            if self._hparams[TransformerConfig].stateful
            else self._hparams[BatchConfig].batch_size // multiple
        )
        return sorted({n for k in range(25) for n in (2**k, rows >> k) if n and rows % n == 0})

    def measure(self, choices: list[Choice]) -> None:
        """Measures each operation's cost, under the layout that is quickest to trace."""

        def brevity(choice: Choice) -> tuple[int, ...]:
            mesh = self.mesh(choice)
            rows = mesh.parts(*BATCH_DIMS)
            return mesh.parts(LAYERS_DIM), mesh.parts("length"), -rows

        briefest = min(choices, key=brevity)
        brief = [briefest, briefest._replace(layout="")]
        if self._target.platform != "cpu":
            brief.insert(0, briefest._replace(num_microbatches=self.microbatches(briefest)[-1]))
        for choice in brief:
            try:
                self._op_costs = LoweredStep(self.step(choice), self._target).op_costs()
                return
            except MeshformerError:
                if choice is brief[-1]:
                    raise

    def estimated(self, choices: Iterable[Choice]) -> list[_Candidate]:
        """Estimates the choices and sorts them by time, without any that has no legal graph."""
        candidates, half = [], self._hparams[PrecisionConfig].activation_dtype != "float32"
        for choice in choices:
            try:
                mesh = self.mesh(choice)
                key = bool(mesh.storage), choice.recompute_grads
                if key not in self._estimators:
                    terms = _unsplit_step(self._hparams, self._model_class, choice)
                    estimator = Estimator(terms, self._op_costs, self._target)
                    self._estimators[key] = estimator, Traffic(terms)
            except MeshformerError:
                continue
            estimator, traffic = self._estimators[key]
            split = Split(mesh, choice.num_microbatches, choice.pipeline_rounds)
            work, memory = estimator.estimate(split)
            transfers = traffic.transfers(split)
            time = step_time(work, transfers, mesh, self._hardware, self._target, half)
            candidates.append(_Candidate(time.step, memory, choice))
        return sorted(candidates)

    def shortlist(self, choices: list[Choice]) -> list[Choice]:
        """Keeps the promising layouts. A pipeline is judged with its most microbatches."""
        stages = {choice: self.mesh(choice).parts(LAYERS_DIM) for choice in choices}
        filled = (
            x._replace(num_microbatches=self.microbatches(x)[-1]) if count > 1 else x
            for x, count in stages.items()
        )
        distinct: dict[tuple, _Candidate] = {}
        for candidate in self.estimated(filled):
            distinct.setdefault(self.identity(candidate.choice), candidate)
        kept: dict[int, list[_Candidate]] = collections.defaultdict(list)
        for candidate in distinct.values():
            faster = kept[self.mesh(candidate.choice).parts(LAYERS_DIM)]
            if len(faster) < _SHORTLIST or candidate.memory < 0.9 * min(x.memory for x in faster):
                faster.append(candidate)
        return [candidate.choice for group in kept.values() for candidate in group]

    def savings(self, choice: Choice, layouts: Layouts) -> Iterator[Choice]:
        """A layout with each storage layout, microbatches, recomputation and rounds."""
        mesh = self.mesh(choice)
        stages, storage = mesh.parts(LAYERS_DIM), ["", *layouts.storage(mesh.axes, mesh.layout)]
        rounds = [
            n for n in _ROUNDS if n == 1 or (stages > 1 and layouts.blocks % (n * stages) == 0)
        ]
        for options in itertools.product(storage, self.microbatches(choice), (False, True), rounds):
            yield Choice(choice.mesh_shape, choice.layout, *options)

    def identity(self, choice: Choice) -> tuple:
        """A key that is equal for choices that differ only in axis order or in saving memory."""
        mesh = self.mesh(choice._replace(num_microbatches=1))
        return tuple(sorted((dim, mesh.axes[axis]) for dim, axis in mesh.layout.items()))

    def finalists(self, candidates: list[_Candidate]) -> list[Plan]:
        """Plans that fit, fastest first, and then the others, smallest first."""
        plans: list[Plan] = []
        refusal = MeshformerError("no layout is legal on this mesh.")
        # A layout's own lowering can need more scratch space than the one that was measured. This
        # is the largest such factor among the plans that did not fit.
        correction, fastest = 1.0, float("inf")
        left, most = list(candidates), FINALISTS
        # Until a plan fits, the search may trace two more.
        while left and len(plans) < (most + 2 if fastest == float("inf") else most):
            fitting = (c for c in left if c.memory * correction <= self._hardware.memory)
            hopeful = next(fitting, None)
            candidate = hopeful or min(left, key=lambda c: c.memory)
            if candidate.seconds > _HOPELESS * fastest or (not hopeful and len(plans) > 1):
                break
            left.remove(candidate)
            self.progress(
                min(1, 0.4 + 0.6 * len(plans) / most), f"Tracing {candidate.choice.mesh_shape}"
            )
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
    """The legal layouts on `mesh_shape`, over the dimensions that are large enough to matter."""
    layouts = _layouts(hparams, model_class).on(parse_mesh_shape(hparams[MeshConfig].mesh_shape))
    return [join_pairs(layout.items()) for layout in layouts]


def rank_layouts(
    hparams: HParams,
    model_class: type[MtfModel],
    hardware: Hardware,
    progress: Progress | None = None,
) -> list[Plan]:
    """The best layouts for `mesh_shape`. No other hparam changes."""
    given = Choice.of(hparams)
    search = _Search(given._replace(layout="").applied(hparams), model_class, hardware, progress)
    search.progress(0, "Listing layouts")
    # A mistake in the other hparams is reported as it is, and not as a want of layouts.
    search.step(given._replace(layout=""))
    choices = [given._replace(layout=layout) for layout in legal_layouts(hparams, model_class)]
    search.progress(0.1, "Costing one block")
    search.measure([choice._replace(storage_layout="") for choice in choices])
    return search.finalists(search.estimated(choices))


def rank_meshes(
    hparams: HParams,
    model_class: type[MtfModel],
    hardware: Hardware,
    devices: int,
    progress: Progress | None = None,
) -> list[Plan]:
    """The best ways to use `devices`, whatever `hparams` say of the mesh."""
    if not 1 <= devices <= MAX_DEVICES:
        raise MeshformerError(f"a mesh has 1 to {MAX_DEVICES:,} devices, not {devices:,}.")
    search = _Search(Choice("", "").applied(hparams), model_class, hardware, progress)
    search.progress(0, "Listing layouts")
    layouts = _layouts(hparams, model_class)
    choices = list(layouts.over(devices))
    search.progress(0.1, "Costing one block")
    search.measure(choices)
    search.progress(0.2, f"Estimating {counted(len(choices), 'layout')}")
    saving = [x for choice in search.shortlist(choices) for x in search.savings(choice, layouts)]
    return search.finalists(search.estimated(saving))
