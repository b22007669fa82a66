"""The run folder: its files, and the storage under them."""
