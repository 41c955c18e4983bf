"""Runs programs as TensorFlow functions."""
