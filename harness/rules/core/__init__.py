"""Holds the parts of a rule: the decorator, scopes, suppressors and checks that APIs share."""
