"""A stand-in for a Databricks workspace, as strict as the real one is known to be."""
