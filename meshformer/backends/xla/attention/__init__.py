"""The fused attention kernels, and the choice between them."""
