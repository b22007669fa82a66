"""The engines that the benchmark measures, each behind `runner.Runner`."""
