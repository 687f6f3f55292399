"""The pretrained tensors that a run never changes, as one safetensors file that the spec names by digest.

With adapters that is the whole base. Otherwise it is the stored buffers and any parameters that the
architecture freezes, of which most models have none. We lay the file out ourselves, so that its bytes
depend on the tensors alone, and so that it is never whole in memory.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from peer.errors import Failure

Tensors = Mapping[str, torch.Tensor]

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def frozen_tensors(model: torch.nn.Module, *, lora: bool) -> Tensors:
    """Of a model that has no adapters yet. Tied weights appear once."""
    stored = model.state_dict().keys()
    tensors = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    tensors |= {
        name: each.detach() for name, each in model.named_parameters() if lora or not each.requires_grad
    }
    return dict(sorted(tensors.items()))


def frozen_digest(tensors: Tensors) -> str | None:
    digest = hashlib.sha256()
    for piece in frozen_file(tensors):
        digest.update(piece)
    return digest.hexdigest() if tensors else None


def frozen_file(tensors: Tensors) -> Iterator[bytes | memoryview]:
    types = {name: _narrowest(tensor) for name, tensor in tensors.items()}
    names = sorted(tensors, key=lambda name: (-types[name].itemsize, name))  # which keeps each aligned
    entries, at = {}, 0
    for name in names:
        span = [at, at := at + tensors[name].numel() * types[name].itemsize]
        entries[name] = {
            "dtype": _TYPE_NAMES[types[name]],
            "shape": tensors[name].shape,
            "data_offsets": span,
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in names:
        yield tensors[name].to(types[name]).reshape(-1).view(torch.uint8).numpy().data


def max_file_bytes(tensors: Tensors) -> int:
    return 1024 + sum(tensor.nbytes + len(name) + 256 for name, tensor in tensors.items())


def load_frozen(tensors: Tensors, path: Path | None) -> None:
    """Fill the tensors from a file whose digest was checked. None stands for a file of no tensors."""
    try:
        shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        if path is None:
            return _require_same(shapes, {})
        with safe_open(path, "pt") as file:
            _require_same(shapes, {name: file.get_slice(name).get_shape() for name in file.keys()})  # noqa: SIM118
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))
    except SafetensorError as error:
        raise Failure(f"the run's frozen weights are malformed ({error}). Tell the run's owner") from None


def _require_same(ours: dict[str, list[int]], theirs: dict[str, list[int]]) -> None:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise Failure(
                f"this transformers release builds other frozen weights than the run has, such as "
                f"{name[:200]}. Install the release that the run uses"
            )


def _narrowest(tensor: torch.Tensor) -> torch.dtype:
    """The type of the checkpoint that it came from, in effect. No bit is lost."""
    for narrow in (torch.bfloat16, torch.float16) if tensor.dtype == torch.float32 else ():
        back = tensor.to(narrow).float()
        # A thread that flushes denormals finds them equal to zero, so the bits are compared too.
        if torch.equal(back, tensor) and torch.equal(back.view(torch.int32), tensor.view(torch.int32)):
            return narrow
    return tensor.dtype
