"""A classifier learns to tell two spirals apart. Start it once, then again with the address that it prints.

python examples/plain_loop.py [ADDRESS]
"""

import sys
import time

import torch

from peer import DiLoCo  # new


def spirals(count):
    labels, turn = torch.randint(2, (count,)), 0.5 + 6 * torch.rand(count)
    angle = turn + torch.pi * labels
    return turn[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + 0.2 * torch.randn(count, 2), labels


def main(**options):
    layers = [torch.nn.Linear(2, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = (spirals(64) for _ in range(100_000))

    with DiLoCo(model, optimizer, name="spirals", inner_steps=20, **options) as diloco:  # new
        for points, labels in diloco.batches(loader):  # new
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(points), labels).backward()
            optimizer.step()
            diloco.step(tokens=len(labels))  # new
            time.sleep(0.01)  # so that there is time to join

    points, labels = spirals(1000)
    print(f"accuracy: {(model.eval()(points).argmax(1) == labels).float().mean():.1%}")
    return model


if __name__ == "__main__":
    torch.set_num_threads(1)  # Two copies on one machine would fight over its cores.
    main(initial_peers=sys.argv[1:], rounds=200)
