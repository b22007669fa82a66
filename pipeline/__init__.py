"""Batch generation that is repeatable bit for bit."""
