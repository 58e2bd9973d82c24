"""Captures launches, addresses and descriptors in code that Dynamo traces."""
