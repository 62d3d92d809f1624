"""Reads the files that users bring, such as prompts and recordings, as people really save them."""
