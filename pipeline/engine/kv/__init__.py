"""The paged KV cache: its blocks, who uses them, and the prefix cache."""
