# In place of Hydra's own default, which logs to stdout. That is for results, and the job logs to stderr itself.
defaults:
  - none
