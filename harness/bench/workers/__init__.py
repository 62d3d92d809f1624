"""The processes that send a stage's load and judge its replies, and how they are led."""
