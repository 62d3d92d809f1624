"""The content of a report, which every format shares."""
