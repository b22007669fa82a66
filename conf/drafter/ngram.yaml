# Prompt lookup.
kind: ngram
max_draft: 16
adaptive: true
