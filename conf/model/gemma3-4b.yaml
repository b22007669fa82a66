name: google/gemma-3-4b-it
