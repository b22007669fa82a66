"""PEFT's LoRA adapters, which are merged into the weights as those load."""
