# From maths problems to training files: eight answers to each, graded against the right one.
# exports/sft.jsonl gets a right answer to each problem that has one, and exports/dpo.jsonl a right and a wrong one.
dataset: file
dataset.path: jobs/rejection-sampling/problems.jsonl
dataset.template_file: jobs/rejection-sampling/prompt.jinja

sampling:
  n: 8
  temperature: 0.8
  max_tokens: 256

grader: math
grader.answer: answer

output:
  dir: outputs/rejection-sampling
  export: [sft, dpo]
