"""`serve --out`: passing an application's traffic on, and judging it."""
