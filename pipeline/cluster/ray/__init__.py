"""`executor=ray`: the Ray session, and workers as actors."""
