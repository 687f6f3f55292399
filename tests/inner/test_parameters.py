"""The flat vector is the model's trained parameters, and shares no memory with them."""

import numpy as np
import pytest
import torch

from peer.inner.parameters import FlatParameters


def test_the_layout_is_sorted_with_tied_weights_once_and_frozen_ones_not_at_all(make_model):
    model = make_model("gpt2")
    model.transformer.wpe.weight.requires_grad_(False)
    parameters = FlatParameters(model)
    names = [name for name, _ in parameters.layout]
    assert names == sorted(set(model.state_dict()) - {"lm_head.weight", "transformer.wpe.weight"})
    assert dict(parameters.layout)["transformer.wte.weight"] == (257, 16)
    assert parameters.size == model.num_parameters(only_trainable=True)


@pytest.mark.filterwarnings("error::UserWarning")
def test_what_is_loaded_reaches_the_model_and_reads_back_in_any_slice(make_model, base, device):
    model = make_model(base)
    parameters = FlatParameters(model)
    model.to(device)  # afterwards, as the inner loop may
    flat = np.arange(parameters.size, dtype=np.float32)
    flat.flags.writeable = False
    parameters.load(flat)
    held = torch.cat([model.get_parameter(name).detach().flatten() for name, _ in parameters.layout])
    assert np.array_equal(held.cpu().numpy(), flat)
    for start, stop in [(0, len(flat)), (0, 0), (3, 5), (47, 4200), (len(flat) - 1, len(flat))]:
        assert np.array_equal(parameters.read(start, stop), flat[start:stop])


def test_nothing_is_aliased(make_model):
    parameters = FlatParameters(make_model())
    flat = np.ones(parameters.size, np.float32)
    parameters.load(flat)
    flat[:] = 2
    parameters.read(0, 5)[:] = 3
    assert (parameters.read(0, parameters.size) == 1).all()


def test_wrong_sizes_are_refused(make_model):
    parameters = FlatParameters(make_model())
    with pytest.raises(ValueError, match="expected"):
        parameters.load(np.ones(parameters.size + 1, np.float32))
    with pytest.raises(ValueError, match="not within"):
        parameters.read(0, parameters.size + 1)


def test_rebasing_adds_to_the_weights_across_tensors(make_model, device):
    model = make_model().to(device)
    parameters = FlatParameters(model)
    before, shift = parameters.vector(), np.arange(5000, dtype=np.float32)
    expected = before + np.pad(shift, (40, len(before) - 5040))
    assert np.array_equal(parameters.vector([(slice(40, 5040), shift)]), expected)
    assert np.array_equal(parameters.vector(), before)
    parameters.rebase(0 * before, [(slice(40, 5040), shift)])
    assert np.array_equal(parameters.reader()(0, parameters.size).cpu().numpy(), expected)
