"""A user's script. Its arguments are DiLoCo's further options, and the step to exit at."""

import json
import sys

import torch
from safetensors.torch import save_file

from peer import DiLoCo


def main(args):
    options, last = json.loads(args[0]), int(args[1])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 16, bias=False), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 4)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    options |= {"inner_steps": 4, "rounds": 5, "host_maddrs": "/ip4/127.0.0.1/tcp/0"}
    with DiLoCo(model, optimizer, name="script", **options) as diloco:
        for step in range(1, 1000):
            points = 1 + torch.rand(8, 4)
            optimizer.zero_grad()
            (model(points) - points.square()).square().mean().backward()
            optimizer.step()
            diloco.step(tokens=len(points))
            if step == last:
                sys.exit(0)
    save_file(dict(model.named_buffers()), "buffers.safetensors")
