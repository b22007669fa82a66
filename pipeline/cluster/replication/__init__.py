"""Sharing outputs between drafters: from other workers, and from earlier runs."""
