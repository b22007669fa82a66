# The default choice of each group. A file holds only what sets its choice apart: every key's type, default and
# meaning stand once, in the dataclasses that pipeline/job/job_config.py gathers. `--help` lists them.
defaults:
  - dataset: mt-bench
  - model: smollm2-135m
  - sampling: default
  - drafter: suffix
  - engine: default
  - executor: ray
  - tracking: mlflow
  - output: default
  - _self_
