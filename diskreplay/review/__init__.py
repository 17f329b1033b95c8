"""The rules that find bad episodes. docs/reviewing.md describes them."""

from diskreplay.review.problem import Problem
from diskreplay.review.rules import problems_of

__all__ = ["Problem", "problems_of"]
