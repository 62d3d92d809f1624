"""From raw records to figures."""
