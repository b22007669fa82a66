# A smaller model with the same tokenizer, named by drafter.name.
kind: model
name: ''
max_draft: 16
adaptive: true
