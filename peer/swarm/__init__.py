"""Carries the protocol over the network: links, all-reduce and catch-up."""
