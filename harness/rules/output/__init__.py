"""Rules about what a reply says. Nearly all hold in every dialect."""
