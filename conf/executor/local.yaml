# One worker, in the driver's own process.
kind: local
