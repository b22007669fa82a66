name: google/gemma-4-31B-it
