"""Declares the rules that one exchange cannot show. The cases in `suites/` report under them."""
