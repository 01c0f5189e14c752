"""The chat-completions protocol, as Databricks and OpenAI-compatible servers speak it."""
