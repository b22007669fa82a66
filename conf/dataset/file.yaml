# Your own rows, from dataset.path.
