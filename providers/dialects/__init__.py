"""The APIs that a provider can speak, each in a file with its validation and its writer."""
