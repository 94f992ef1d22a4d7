"""Run tests under sanitizers and Valgrind.

Child interpreters import this package before pytest does, which pytest accepts on this word: PYTEST_DONT_REWRITE
"""
