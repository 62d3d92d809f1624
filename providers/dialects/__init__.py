"""The APIs in which a model can be asked: how each words a request and writes a reply."""
