"""Verify a run against its model, and compare two runs."""
