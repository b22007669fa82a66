"""From a run's answers to their scores, and from those to a few figures."""
