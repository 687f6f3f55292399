"""The inner part of DiLoCo: the steps that a peer takes alone, between syncs.

loop.py takes a step with the optimizers of optimizer.py, and parameters.py shows the model to the rest of the
peer as one flat vector. island.py and island_loop.py do the same on several GPUs under torchrun. script.py
serves the library, where a user's script takes the steps.
"""

import peer.model  # noqa: F401  It must load before transformers does.
