# @package _global_
# `+experiment=smoke`: a few short answers, to try a model or an input.
defaults:
  - override /executor: local
  - override /tracking: none

dataset:
  limit: 4
sampling:
  max_tokens: 32
