# Continues a sequence as its own text and other outputs have continued before.
kind: suffix
max_draft: 16
adaptive: true
tree: true
max_tokens: 2000000
replicate: true
warm_from: []
