"""The reply types of the official SDKs, and where JSON departs from them."""
