# The default choice of each group, and the keys that all choices of a group share.
# `reprise run --help` says what each key means, and `reprise run --cfg job` shows the composed config.
defaults:
  - _self_
  - dataset: mt-bench
  - model: smollm2-135m
  - sampling: default
  - drafter: suffix
  - engine: default
  - executor: ray
  - tracking: mlflow
  - output: default
  - grader: none

seed: 0
job: null
date: null
dry_run: false

dataset:
  path: null
  limit: null
  turns: null
  id: null
  system: null
  split_special_tokens: false

model:
  revision: null
  dtype: auto
  quantize: none
  adapter: null
  max_context: null
  template_args: {}
