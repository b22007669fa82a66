name: google/gemma-3-12b-it
