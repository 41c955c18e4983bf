"""A folder that checks the XLA mesh on a machine with a GPU, and without TensorFlow."""
