"""Keeps the chats and documents that share a sequence from attending to one another."""

from typing import Any

import torch

from peer.types import BOUNDARY

_NO_LABEL = -100  # as torch and transformers have it


def model_inputs(sequences: torch.Tensor, *, boundaries: bool) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's arguments and the labels, for sequences as peer.data.rows lays them out."""
    flagged = torch.maximum(sequences, ~sequences)
    ids = flagged % BOUNDARY
    inputs = {"input_ids": ids, "use_cache": False}
    if boundaries:
        index = torch.arange(ids.shape[1], device=ids.device)
        starts = torch.where((flagged >= BOUNDARY).roll(1, dims=1), index, 0)
        inputs["position_ids"] = index - starts.cummax(dim=1).values
    return inputs, ids.masked_fill(sequences < 0, _NO_LABEL)
