"""The examples of CONTRIBUTING.md work when they are added to the one file that it names."""

import re

import numpy as np
import torch

from peer.outer import codecs, optimizer
from tests.processes.lab import REPOSITORY
from tests.runtime.test_library import peer


def test_a_new_codec_and_a_new_outer_optimizer_train_a_model(tmp_path, monkeypatch):
    text = (REPOSITORY / "CONTRIBUTING.md").read_text("utf-8")
    for module, table, name in [(codecs, "CODECS", "Sign"), (optimizer, "OUTER_OPTIMIZERS", "HeavyBall")]:
        added = {}
        exec(re.search(rf"^class {name}\(.*?(?=^```)", text, re.M | re.S)[0], vars(module) | {table: added})
        monkeypatch.setitem(getattr(module, table), *added.popitem())

    model = torch.nn.ParameterDict({"a": torch.zeros(2)})
    options = {"codec": "sign", "outer_optimizer": "heavy-ball", "outer_lr": 1, "outer_momentum": 0.5}
    with peer(tmp_path, model, inner_steps=1, **options) as diloco:
        model["a"].data += torch.tensor([1.0, -3.0])
        diloco.step()  # It sends 2 and -2, and keeps -1 and -1.
        np.testing.assert_array_equal(model["a"].data, [2, -2])
        diloco.step()
    np.testing.assert_array_equal(model["a"].data, [2 + 1 - 1, -2 - 1 - 1])
