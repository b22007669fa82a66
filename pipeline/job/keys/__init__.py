"""From a command line, a job file and Hydra's config files to a JobConfig."""
