"""An instant provider that conforms, or breaks in named ways."""
