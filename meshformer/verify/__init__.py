"""Checks that a model gives the same results on its mesh as it does on one device."""
