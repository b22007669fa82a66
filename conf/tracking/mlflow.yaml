# One MLflow run for each job.
kind: mlflow
uri: null
experiment: reprise
report: true
