"""Rules that compare the two sides of a gateway, in their Chat form."""
