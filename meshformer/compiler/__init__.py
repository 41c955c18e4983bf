"""Compiles a model and its hparams into programs. This needs TensorFlow and Mesh TensorFlow."""

from meshformer.compiler.compiler import Compiler, model_class_of

__all__ = ["Compiler", "model_class_of"]
