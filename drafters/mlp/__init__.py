"""MLP speculators in the layout of IBM's accelerators. `config` imports no torch, so that a driver can check one."""
