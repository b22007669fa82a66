"""From a shard's rows to its records: conversations, and the routine that feeds them to an engine."""
