"""Evals: scripted conversations with an agent, and checks on what it says and does."""

from appkit.evals.assertions import Match, equals, includes, matches
from appkit.evals.context import EvalContext
from appkit.evals.datasets import user_turns
from appkit.evals.definition import define_eval, define_eval_config
from appkit.evals.judges import is_judge_configured

__all__ = [
    "EvalContext",
    "Match",
    "define_eval",
    "define_eval_config",
    "equals",
    "includes",
    "is_judge_configured",
    "matches",
    "user_turns",
]
