"""The parts that families compose. They describe a model without importing torch, until they are loaded."""
