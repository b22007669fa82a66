"""Metrics, progress and MLflow."""
