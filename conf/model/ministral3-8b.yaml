name: mistralai/Ministral-3-8B-Instruct-2512-BF16
