"""Each preset is the size that it claims, and can take a step."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from peer.config.loading import load_spec, presets
from peer.config.machine import MachineSettings
from peer.data.tokenizer import Tokenizer
from peer.inner.loop import InnerLoop
from peer.model.build import build_model, resolve_model_config

# Millions of parameters, and the size of the vocabulary of the preset's tokenizer.
STATED = {
    "tiny": (0.115, 257),
    "paper-60m": (60, 32_100),
    "paper-150m": (150, 32_100),
    "paper-400m": (400, 32_100),
    "community": (70, 49_152),
    "community-1b": (1000, 49_152),
}


def test_every_other_preset_starts_from_a_pretrained_model():
    assert {name for name in presets() if not load_spec(name, []).model.pretrained} == STATED.keys()


def config_of(spec, vocabulary):
    config = resolve_model_config(spec.model.config, Tokenizer(None).pretrained(), spec.data.seq_len)
    return config | {"vocab_size": vocabulary}


@pytest.mark.parametrize("name", STATED)
def test_a_preset_is_within_a_tenth_of_its_stated_size(name):
    millions, vocabulary = STATED[name]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config_of(load_spec(name, []), vocabulary))
        )
    assert model.num_parameters() / 1e6 == pytest.approx(millions, rel=0.1)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("1b" in name)) for name in STATED]
)
def test_a_preset_cut_to_one_layer_takes_a_step(name):
    spec = load_spec(name, ["model.config.num_hidden_layers=1", "data.seq_len=16", "inner.batch_size=1"])
    vocabulary = STATED[name][1]
    inner = InnerLoop(
        build_model(config_of(spec, vocabulary), 0), spec, torch.device("cpu"), MachineSettings(), print
    )
    batch = np.arange(16)[None]
    before = inner.step(batch, 5, 0.0, lambda: False).item()
    assert before == pytest.approx(math.log(vocabulary), rel=0.3)
    assert inner.evaluate(batch) < before


@pytest.mark.parametrize(("preset", "access"), [("finetune", {"access": "invite"}), ("community", {})])
def test_own_text_takes_a_preset_out_of_public_view_and_leaves_its_invitations(preset, access):
    swarm = load_spec(preset, [], own_data=True).swarm
    assert swarm.model_dump(include={"access"}, exclude_unset=True) == access
