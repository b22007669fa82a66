# The requests of an OpenAI batch file, from dataset.path.
kind: openai-batch
