"""The rules that find bad episodes. docs/reviewing.md gives each one's threshold."""

from diskreplay.review.problem import Problem
from diskreplay.review.rules import problems_of

__all__ = ["Problem", "problems_of"]
