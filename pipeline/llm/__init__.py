"""A model that stays loaded in the caller's process, and lm-eval's back end over it."""
