# Prompt lookup.
