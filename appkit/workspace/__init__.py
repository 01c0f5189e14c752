"""Databricks credentials and REST calls, and the HTTP session that all outbound calls share."""
