"""The APIs that a provider can speak, each with request translation, validation and a writer."""
