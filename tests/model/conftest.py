"""Small real models: llama, and gpt2 for its tied weights and dropout."""

import pytest
import torch

from peer.data.tokenizer import Tokenizer
from peer.model.build import build_model, resolve_model_config

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
CONFIGS = {
    "llama": {"model_type": "llama", "intermediate_size": 32, **SIZES},
    "gpt2": {"model_type": "gpt2", **SIZES},
}


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer(None).pretrained()


@pytest.fixture(scope="session")
def resolve(tokenizer):
    def resolve(base="llama", **changes):
        return resolve_model_config(CONFIGS[base] | changes, tokenizer, 16)

    return resolve


@pytest.fixture(scope="session")
def make_model(resolve):
    def make_model(base="llama", seed=0, **changes):
        return build_model(resolve(base, **changes), seed)

    return make_model


@pytest.fixture(params=list(CONFIGS))
def base(request):
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device(request.param)
