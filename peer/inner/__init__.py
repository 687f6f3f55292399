"""The steps that a peer takes alone: the optimizer, micro-batches, flat parameters and islands."""

import peer.model  # noqa: F401  It must load before transformers does.
