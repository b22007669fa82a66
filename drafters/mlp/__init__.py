"""MLP speculators in the layout of IBM's accelerators. `speculator_config` needs no torch: a driver imports it."""
