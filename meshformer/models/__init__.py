"""The models. They only build a Mesh TensorFlow graph, which other packages compile and train."""
