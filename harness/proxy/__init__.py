"""Passes an application's traffic on and judges it, for `serve --out`."""
