"""Rules about HTTP, event streams and errors. Nearly all hold in every dialect."""
