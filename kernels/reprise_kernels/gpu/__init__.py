"""Row-invariant Triton kernels for NVIDIA GPUs."""
