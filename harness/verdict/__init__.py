"""The verdict of a run, and the reasons for it."""
