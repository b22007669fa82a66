"""Row-invariant kernels behind one interface."""
