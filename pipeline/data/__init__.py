"""Sources, chat rendering and the run folder."""
