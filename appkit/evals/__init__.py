"""Evals: scripted conversations with an agent, and checks on what it says and does."""

from appkit.evals.context import EvalContext, is_judge_configured
from appkit.evals.datasets import user_turns
from appkit.evals.definition import define_eval, define_eval_config
from appkit.evals.matchers import Match, equals, includes, matches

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
