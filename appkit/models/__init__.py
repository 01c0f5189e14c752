"""Adapters: each makes one call to a model and yields its reply as events."""
