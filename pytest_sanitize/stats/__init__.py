"""Intervals, verdicts, order dependence and history."""
