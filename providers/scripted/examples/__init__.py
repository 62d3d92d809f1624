"""Makes up text that fits a schema, a regular expression or a grammar."""
