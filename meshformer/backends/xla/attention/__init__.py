"""Fused attention kernels: which one serves a block, and how it fills that block's holes."""
