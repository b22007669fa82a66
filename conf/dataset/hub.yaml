# A dataset of the Hugging Face hub, named by dataset.name, or a folder that `datasets` reads.
