"""The content of a report, and the escaping of its text, which every format shares."""
