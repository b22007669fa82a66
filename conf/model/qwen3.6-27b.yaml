name: Qwen/Qwen3.6-27B
