# A smaller model with the same tokenizer, named by drafter.name.
