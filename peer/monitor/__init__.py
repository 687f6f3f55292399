"""A run seen from outside: peer.status, the live page and peer.check."""
