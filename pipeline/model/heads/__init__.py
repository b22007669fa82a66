"""Draft heads: a layer or two that guess the next tokens from the hidden states of the target model."""
