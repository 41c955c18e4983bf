"""Assembles a `Model` from a back end and a compiler, a program cache or stored programs."""

import dataclasses
from typing import TYPE_CHECKING

from meshformer.backends import open_backend, resolve_mesh_impl
from meshformer.config.groups import MeshConfig, PrecisionConfig, ScheduleConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import AUTO_LAYOUT
from meshformer.config.options import Origin
from meshformer.config.registry import BUILT_IN_MODELS, MODELS, snake_case
from meshformer.errors import MeshformerError
from meshformer.model.model import Model
from meshformer.model.precision import warn_if_emulated
from meshformer.model.program_cache import CachedPrograms
from meshformer.model.stored import Precompiled, StoredPrograms, user_entries
from meshformer.model.unread import refuse_unread
from meshformer.program import Backend, ProgramSource, Target
from meshformer.program.schedule import learning_rate

if TYPE_CHECKING:
    from meshformer.models.base import MtfModel


def model_name(model: "type[MtfModel] | str") -> str:
    if isinstance(model, str):
        return model
    return MODELS.name_of(model) or snake_case(model.__name__)


def _allows_xla(mesh_impl: str) -> bool:
    return mesh_impl == "auto" or resolve_mesh_impl(mesh_impl) == "xla"


def require_xla(hparams: HParams) -> None:
    mesh_impl = hparams[MeshConfig].mesh_impl
    if not _allows_xla(mesh_impl):
        raise MeshformerError(
            f"only the XLA mesh has stored programs, and mesh_impl is {mesh_impl}. "
            "Add --hparams=mesh_impl=xla."
        )


def target_for(hparams: HParams, target: Target) -> Target:
    """Returns the back end's `target`, switched to exact mode if the hparams ask for it."""
    exact = hparams[MeshConfig].exact
    if exact and target.platform == "tpu":
        raise MeshformerError("exact=true sums in float64, which a TPU lacks. Set exact=false.")
    return dataclasses.replace(target, exact=exact)


def _mesh_impl(config: MeshConfig) -> str:
    if not config.exact:
        return config.mesh_impl
    if not _allows_xla(config.mesh_impl):
        raise MeshformerError(
            f"exact=true runs on the XLA mesh, and mesh_impl is {config.mesh_impl}. Set "
            "mesh_impl=auto."
        )
    return "xla"


def _compiled_here(
    hparams: HParams, model: "type[MtfModel] | str", seed: int, pads_batches: bool
) -> tuple[ProgramSource, Backend]:
    from meshformer import planning
    from meshformer.compat import hide_gpus
    from meshformer.compiler import Compiler, model_class_of

    model_class, config = model_class_of(model), hparams[MeshConfig]
    backend = open_backend(config.mesh_shape, _mesh_impl(config), seed, config.deterministic)
    if backend.target.mesh_impl == "xla":
        # This must follow `open_backend`, which chooses this worker's GPUs: CUDA reads that choice
        # only once, when anything first looks for a GPU.
        hide_gpus()
    if config.layout == AUTO_LAYOUT:
        layout = backend.cluster.exchange(planning.choose_layout(hparams, model_class))[0]
        config.assign(Origin.DERIVED, layout=layout)
    settings = backend.memory, pads_batches, backend.has_cpu_kernels
    return Compiler(hparams, model_class, target_for(hparams, backend.target), *settings), backend


def _may_only_predict(hparams: HParams, model: "type[MtfModel] | str") -> bool:
    """Whether the model can be opened for prediction alone, on XLA and with cached programs.

    A user's own code rules that out: it might not run on XLA, and the cache would miss its changes.
    """
    config = hparams[MeshConfig]
    is_ours = model in BUILT_IN_MODELS and not user_entries(hparams, str(model))
    return is_ours and _allows_xla(config.mesh_impl) and config.layout != AUTO_LAYOUT


def _for_predicting(
    hparams: HParams, model: str, seed: int, published_dtype: str
) -> tuple[ProgramSource, Backend]:
    """Opens cached programs on the XLA mesh, which decodes faster than TensorFlow even on a CPU."""
    config = hparams[MeshConfig]
    backend = open_backend(config.mesh_shape, "xla", seed, config.deterministic)
    backend.expect_decoding()
    target = target_for(hparams, backend.target)

    def open_compiler(hparams: HParams) -> ProgramSource:
        from meshformer.compat import hide_gpus
        from meshformer.compiler import Compiler, model_class_of

        hide_gpus()
        settings = target, backend.memory, True, backend.has_cpu_kernels, published_dtype
        return Compiler(hparams, model_class_of(model), *settings)

    made_for = model, target, published_dtype
    return CachedPrograms(hparams, made_for, open_compiler, backend.has_cpu_kernels), backend


def open_model(
    hparams: HParams,
    model: "type[MtfModel] | str",
    seed: int,
    precompiled: Precompiled | None = None,
    pads_batches: bool = False,
    published_dtype: str | None = None,
) -> Model:
    """Returns a `Model` on the devices that the hparams describe.

    It resolves `layout=auto` in `hparams`. With `precompiled`, TensorFlow is not loaded.

    `published_dtype` is the type of the pretrained matrices that will be loaded. Giving it asks for
    a model that only predicts, which is faster. A model that cannot be opened that way can still
    train, as its attribute `trains` shows.
    """
    hparams[ScheduleConfig].note_given_rate()
    # Computing one rate finds a mistake in the schedule before anything is compiled.
    learning_rate(hparams, 0)
    refuse_unread(hparams, model_name(model))
    source: ProgramSource
    trains = True
    if precompiled:
        require_xla(hparams)
        config = hparams[MeshConfig]
        backend = open_backend(config.mesh_shape, "xla", seed, config.deterministic)
        platform = backend.target.platform
        source = StoredPrograms(precompiled, hparams, model_name(model), platform, seed)
    elif published_dtype and _may_only_predict(hparams, model):
        source, backend = _for_predicting(hparams, str(model), seed, published_dtype)
        trains = False
    else:
        source, backend = _compiled_here(hparams, model, seed, pads_batches)
    agreed = hparams.values() | {"the seed": seed, "the model": model_name(model)}
    backend.cluster.require_agreement(agreed)
    opened = Model(model_name(model), hparams, source, backend, trains)
    if backend.target.platform == "cpu":
        warn_if_emulated(hparams[PrecisionConfig].activation_dtype)
    return opened
