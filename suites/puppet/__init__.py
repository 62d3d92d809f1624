"""Lets cases run with a puppet as their model. harness/puppet/__init__.py explains the puppet.

A `Player` stands between a case and its sender. For each request it measures the tail, adds the
cue for a script, and notes on the exchange what the model wrote, so that rules can judge the reply
from the exchange alone. A case may give the script; otherwise the scripted model composes one.
"""
