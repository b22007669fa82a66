name: openai/gpt-oss-20b
