# Answers each night's OpenAI batch file. Every request brings its own settings.
dataset: openai-batch
dataset.path: requests/{date}.jsonl

model: smollm2-135m

output:
  dir: outputs/nightly-batch/{date}
  export: openai-batch

tracking:
  experiment: nightly-batch
