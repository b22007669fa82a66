"""Continuous batching with seeded speculative decoding."""
