"""Describes the reply types of the official SDKs, and finds where JSON departs from them."""
