"""Runs programs as StableHLO, on JAX's runtime."""
