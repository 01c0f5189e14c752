"""Databricks credentials and REST calls."""
