"""Shows runs to people: in the terminal, as HTML and as Markdown."""
