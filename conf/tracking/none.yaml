# No tracking.
kind: none
