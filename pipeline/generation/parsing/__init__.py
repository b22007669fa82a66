"""`output.parse`: a completion as its reasoning, its answer and its tool calls."""
