name: mistralai/Ministral-3-3B-Instruct-2512-BF16
