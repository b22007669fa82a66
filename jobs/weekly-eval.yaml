# MT-bench answers from the latest revision of a model, in the file that FastChat's judge reads.
# The digest changes only when the answers do, so an unchanged week needs no judging.
dataset: mt-bench

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

output:
  dir: outputs/weekly-eval/{date}
  export: fastchat

tracking:
  experiment: weekly-eval
