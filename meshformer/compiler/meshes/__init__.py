"""The three implementations of a mesh: placement, SIMD and XLA."""
