"""Takes a request through fixed stages to its reply. A switch can change it at each stage."""
