# An EAGLE-3 head, named by drafter.name. With suffix: true the suffix cache drafts too, under the keys that follow it.
kind: eagle3
name: ''
max_draft: 16
adaptive: true
suffix: false
tree: true
max_tokens: 2000000
replicate: true
warm_from: []
