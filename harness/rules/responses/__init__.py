"""Rules about the wire format of the Responses API."""
