"""HTTP in both directions: the clients that reach a provider, and the server that offers one."""
