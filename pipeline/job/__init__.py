"""From keys and values to a checked job, and its launch."""
