"""Drafters guess a sequence's next tokens. They change a run's time, never its output."""
