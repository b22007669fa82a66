name: unsloth/gpt-oss-20b-BF16
