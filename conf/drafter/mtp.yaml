# The checkpoint's own prediction head. With suffix: true the suffix cache drafts too, under the keys that follow it.
kind: mtp
max_draft: 16
adaptive: true
suffix: false
tree: true
max_tokens: 2000000
replicate: true
warm_from: []
