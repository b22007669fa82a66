"""A finished run as JSON Lines that other tools read."""
