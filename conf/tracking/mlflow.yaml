# One MLflow run for each job.
