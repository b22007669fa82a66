# An MLP speculator, named by drafter.name.
kind: mlp
name: ''
max_draft: 16
adaptive: true
