"""Builds and lowers Small's SIMD training step, without running it."""

from benchmarks.workloads import WORKLOADS
from meshformer import MtfTransformer, ProblemHParams
from meshformer.compiler import Compiler
from meshformer.compiler.lowering import lower
from meshformer.program import Target


def make(hparams: str):
    model = WORKLOADS["small"]
    settings = model.hparams(hparams)
    settings.problem_hparams = ProblemHParams({"targets": model.vocab})
    return lambda: len(lower(Compiler(settings, MtfTransformer).check(), Target()).outputs)
