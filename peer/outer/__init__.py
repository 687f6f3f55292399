"""The shared state and its arithmetic: codecs, the Nesterov step and hashes."""
