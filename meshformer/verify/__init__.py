"""Compares a model on its mesh with the unsplit one."""
