"""Speculative decoding: asking the drafter, budgeting its drafts, and verifying them."""
