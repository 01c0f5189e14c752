"""What one user can do that might hurt the rest. Each case checks the answer that this user gets.

A case takes a scale, by which it multiplies its size or its number.
"""

from benchmarks.heavy import requests, runs, tools
from benchmarks.heavy.user import HEAVY, Case, Heavy

__all__ = ["CASES", "HEAVY", "Case", "Heavy"]

CASES = {
    name: case
    for module in (requests, tools, runs)
    for name, case in vars(module).items()
    if isinstance(case, Case)
}
