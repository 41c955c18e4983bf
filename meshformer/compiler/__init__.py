"""From a model and hparams to programs. This half needs TensorFlow and Mesh TensorFlow."""

from meshformer.compiler.compiler import Compiler, model_class_of

__all__ = ["Compiler", "model_class_of"]
