"""Checkpoints, their architectures, and the decoder."""
