"""The chunked loss against each architecture's own."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from peer.config.model import LoraSpec
from peer.model import loss
from peer.model.adapters import add_adapters
from peer.model.loss import ChunkedLoss

VOCABULARY = 4099
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
GROUPED = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
MODELS = {
    "tied": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "a bias": ("phi", GROUPED),
    "a cap": ("gemma2", GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "a divisor": ("granite", GROUPED | {"logits_scaling": 3.0}),
    "a factor": ("cohere", GROUPED | {"logit_scale": 0.3, "eos_token_id": 1}),
    "a router's loss": (
        "mixtral",
        GROUPED | {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 1.0},
    ),
    "gpt2": ("gpt2", SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
}


def build(name, device):
    torch.manual_seed(0)
    kind, config = MODELS[name]
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, vocab_size=VOCABULARY, **config)).to(
        device
    )


def assert_same_loss_and_gradients(model, device, dtype=torch.float32, tolerance=1e-5):
    tokens = torch.randint(VOCABULARY, (3, 11), generator=torch.Generator().manual_seed(1)).to(device)
    labels, plain = tokens.masked_fill(tokens % 3 == 0, -100), copy.deepcopy(model)
    chunked = ChunkedLoss(model, device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        with chunked.in_use():
            ours = model(input_ids=tokens, labels=labels, use_cache=False)
        theirs = plain(input_ids=tokens, labels=labels, use_cache=False)
    assert ours.loss.item() == pytest.approx(theirs.loss.item(), rel=tolerance)
    for each in (ours, theirs):
        (3 * each.loss).backward()
    for (name, one), other in zip(model.named_parameters(), plain.parameters(), strict=True):
        if other.requires_grad:
            assert (one.grad - other.grad).norm() <= 10 * tolerance * other.grad.norm() + 1e-6, name
    with torch.no_grad():
        logits = model(input_ids=tokens, use_cache=False).logits
        expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]).item()
        assert chunked.cross_entropy({"input_ids": tokens}, labels) == pytest.approx(expected, rel=1e-5)
    return ours.logits.numel()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 7 * VOCABULARY)


@pytest.mark.parametrize("name", MODELS)
def test_no_logits_are_kept_and_the_gradients_are_the_models_own(name, device):
    assert assert_same_loss_and_gradients(build(name, device), device) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_the_loss_is_still_summed_in_32(dtype, device):
    assert assert_same_loss_and_gradients(build("tied", device), device, dtype, 2e-3) == 0


@pytest.mark.parametrize(
    ("name", "lora"),
    [("tied", {}), ("tied", {"trainable_tokens": [3, 9]}), ("a bias", {"target_modules": "lm_head"})],
)
def test_adapters_and_trained_rows_of_the_output_layer_get_their_gradients(name, lora, device):
    model = build(name, device)
    add_adapters(model, LoraSpec(r=2, **lora), 0)
    for each in model.parameters():
        each.data += 0.1 * torch.randn_like(each) * each.requires_grad
    assert assert_same_loss_and_gradients(model, device) == 0


def test_a_model_that_treats_its_logits_in_an_unknown_way_keeps_its_own_loss(device):
    model = build("tied", device)
    model.lm_head.weight.data *= 0.02  # as in a new model, whose logits such a cap would hardly change
    model.lm_head.register_forward_hook(lambda _, __, logits: 30 * (logits / 30).tanh())
    assert assert_same_loss_and_gradients(model, device) > 0
