"""The engines that the benchmark measures, each behind `protocol.Runner`."""
