"""Tensor2Tensor's problems, records and vocabularies."""
