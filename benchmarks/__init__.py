"""Benchmarks, run by hand on Linux with two free cores. Start with `compare`."""
