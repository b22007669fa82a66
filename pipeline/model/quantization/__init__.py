"""Quantised checkpoints, with a file for each format. Only `unpacking` imports torch, which the driver does not."""
