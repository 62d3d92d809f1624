"""Tests whether a provider serves the same model as a recorded reference.

Throughout the package, `ours` is the reference's and `theirs` is the candidate's.
"""
