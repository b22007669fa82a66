"""A run as one HTML page."""

REPORT_FILE = "report.html"  # in the run folder, and among the MLflow run's artifacts
