# One MLflow run for each job.
kind: mlflow
uri: null
experiment: null
run_name: null
tags: {}
report: true
