"""Builds, loads, adapts and exports a model."""

import os

# Where the `kernels` package is installed, some models would fetch compiled code from the Hub. A run's
# spec picks the model, and must not be able to cause that. Some releases read this once, on import.
os.environ["USE_HUB_KERNELS"] = "NO"
