name: mistralai/Mixtral-8x7B-Instruct-v0.1
