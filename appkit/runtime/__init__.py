"""Runs agents: the supervisor, a stream for each run, and the one loop."""
