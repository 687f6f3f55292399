"""Discovery, identity and transport on hivemind. Internal, apart from `python -m dht.bootstrap`."""

__version__ = "0.1.0"
