"""Rules about what a reply says, which hold in every dialect."""
