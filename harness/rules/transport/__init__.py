"""Rules about HTTP and event streams, which hold in every dialect."""
