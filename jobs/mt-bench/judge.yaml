# A judge's verdict on each MT-bench answer. run.sh, beside this file, runs it between answering and scoring.
dataset: run
dataset.path: outputs/mt-bench/answers
dataset.template_file: jobs/mt-bench/judge.jinja

sampling:
  temperature: 0
  # A paragraph of reasons, and then the rating. Its bound keeps a judge that rambles from running out of tokens.
  regex: '[^\n]{1,600}\n\n?Rating: \[\[([1-9]|10)\]\]'

output.dir: outputs/mt-bench/verdicts
