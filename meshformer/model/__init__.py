"""A model's weights on a mesh, and the programs that run on them. The optimizer lives elsewhere."""
