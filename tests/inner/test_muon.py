"""Muon against torch's, and which parameters it takes."""

import re

import pytest
import torch

from peer.config.model import LoraSpec
from peer.inner import muon
from peer.inner.muon import Muon, orthogonalise
from peer.inner.optimizer import hidden_matrices
from peer.inner.parameters import trained_parameters
from peer.model.adapters import add_adapters

SHAPES = [(16, 48), (48, 16), (16, 16), (16, 48), (1, 9)]


def moved(make_optimizer, shapes=SHAPES, device="cpu"):
    """How three steps move each parameter."""
    generator = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
    parameters = [torch.nn.Parameter(each.clone()) for each in start]
    optimizer = make_optimizer(parameters)
    for _ in range(3):
        for each in parameters:
            each.grad = torch.randn(each.shape, generator=generator).to(device)
        optimizer.step()
    return [after.detach() - before for after, before in zip(parameters, start, strict=True)]


def ours(parameters, bf16=False):
    return Muon(parameters, 0.1, 0.8, 0.1, bf16=bf16)


@pytest.mark.parametrize("bf16", [False, True])
def test_steps_are_torchs_within_its_bf16_rounding(device, bf16):
    def theirs(parameters):
        return torch.optim.Muon(parameters, 0.1, 0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw")

    got = moved(lambda parameters: ours(parameters, bf16), device=device)
    for step, expected in zip(got, moved(theirs, device=device), strict=True):
        assert (step - expected).norm() < 0.05 * expected.norm()


def test_batching_changes_no_step(monkeypatch):
    together = moved(ours)
    monkeypatch.setattr(muon, "BATCH_VALUES", 1)
    torch.testing.assert_close(moved(ours), together)


def test_each_expert_of_a_stack_is_a_matrix_of_its_own():
    stack = torch.randn(1, 3, 32, 16) * torch.tensor([1, 100, 0]).view(3, 1, 1)
    first, second, unused = torch.linalg.svdvals(orthogonalise(stack, torch.float32))[0]
    assert 0.6 < min(*first, *second) < max(*first, *second) < 1.25
    assert not unused.any()


def test_a_parameter_without_a_gradient_or_without_values_stays_as_it_is():
    assert moved(ours, [(0, 4)])[0].shape == (0, 4)
    ours([unused := torch.nn.Parameter(torch.ones(2, 2))]).step()
    assert (unused == 1).all()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "_proj"),
        ({"tie_word_embeddings": True}, "_proj"),
        ({"model_type": "gpt2"}, r"\.c_\w+\.weight"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_key_value_heads": 2}, "_proj"),
    ],
)
def test_it_takes_the_hidden_matrices_and_no_embedding_head_norm_or_bias(make_model, config, expected):
    model = make_model("gpt2") if config.get("model_type") == "gpt2" else make_model(**config)
    assert hidden_matrices(model) == {name for name in trained_parameters(model) if re.search(expected, name)}


def test_it_takes_adapters_and_no_token_rows(make_model):
    add_adapters(model := make_model(), LoraSpec(trainable_tokens=(1, 2)), 0)
    trained = set(trained_parameters(model))
    assert trained > trained & hidden_matrices(model) == {name for name in trained if ".lora_" in name}
