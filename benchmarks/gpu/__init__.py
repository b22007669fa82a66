"""The check and the benchmarks for a GPU host."""
