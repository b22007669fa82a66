"""The shard routine, and the executors that run it."""
