# @package hydra
# In place of Hydra's own default: it makes no folder unless you set one of these. A job's files go to output.dir.
run:
  dir: .
sweep:
  dir: .
  subdir: ${hydra.job.num}
