# No tracking.
