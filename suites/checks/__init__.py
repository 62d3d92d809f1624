"""Checks that take several requests, shared by the cases."""
