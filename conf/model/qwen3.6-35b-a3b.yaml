name: Qwen/Qwen3.6-35B-A3B
