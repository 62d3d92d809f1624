"""Cases in the shape of one real client. They run only when asked for."""
