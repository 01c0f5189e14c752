"""Evals: scripted conversations with an agent, and checks on what it says and does."""
