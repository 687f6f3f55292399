"""The language model of a run: building it, loading a pretrained one, adapting it and exporting it.

build.py makes a model from a run's config, pretrained.py and files.py bring in a pretrained one, and
adapters.py adds LoRA. forward.py turns sequences into the model's inputs, and generates text. export.py and
export_files.py write the result for other programs. device.py chooses where it all runs.
merge.py joins models that were tuned apart, which experts.py reads and mixture.py routes between.

Import this package before transformers, because of the setting below. This file must not load transformers
itself, since the library (`from peer import DiLoCo`) imports it.
"""

import os

# Where the `kernels` package is installed, some models would fetch compiled code from the Hub. A run's
# spec picks the model, and must not be able to cause that. Some releases read this once, on import.
os.environ["USE_HUB_KERNELS"] = "NO"
