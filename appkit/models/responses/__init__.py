"""The Responses protocol, as OpenAI, Databricks and the Supervisor API speak it."""
