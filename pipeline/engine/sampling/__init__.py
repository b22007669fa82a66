"""Sampling parameters, and the logit edits and grammar masks that they ask of the sampler."""
