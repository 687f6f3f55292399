"""Peer identities, peer discovery and byte streams, on top of hivemind's libp2p daemon and DHT.

This is the only package that imports hivemind, and it knows nothing about training. Start with node.py. It is
internal, apart from the command `python -m dht.bootstrap`.
"""

__version__ = "0.1.0"
