"""Users' scripts, for the lab to run as `main([NAME, FOLDER, OPTIONS])`. Each saves its model's weights."""

import itertools
import json
import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from safetensors.torch import save_file

from peer import DiLoCo, Failure
from peer.inner.sharding import whole
from peer.protocol.machine import StateMachine
from peer.runtime.checkpointer import LocalStore


def main(args):
    name, folder, options = args[0], Path(args[1]), json.loads(args[2])
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
    os.chdir(folder.parent)
    model = globals()[name](dir=folder, **options)
    if isinstance(model, int):  # an exit status
        return model
    # Integer buffers stay local.
    tensors = [(name, each) for name, each in model.named_buffers() if each.is_floating_point()]
    tensors += model.named_parameters()
    save_file({name: each.detach() for name, each in tensors}, folder / "final.safetensors")


def plain_loop(hold=None, **options):
    """The example. With `hold`, it stands still after round 3 until it has two other peers."""
    from examples import plain_loop

    if hold:
        step = DiLoCo.step

        def held(diloco, tokens):
            step(diloco, tokens)
            while diloco.round == 3 and diloco._worker.runtime.sync.peers < 3:
                time.sleep(0.01)

        DiLoCo.step = held
    return plain_loop.main(**options)


def with_trainer(**options):
    from examples import with_trainer

    return with_trainer.main(**options)


def drift(pace, steps, tokens=1, dies=False, **options):
    """Each step moves all weights by `pace`, from 0, and gives them new memory as careless code does."""
    model = torch.nn.Linear(200, 200, bias=False)
    torch.nn.init.zeros_(model.weight)
    options |= {"inner_steps": 4, "codec": "fp32", "outer_lr": 1, "outer_momentum": 0}
    diloco = DiLoCo(model, torch.optim.SGD(model.parameters()), name="drift", **options).__enter__()
    for _ in torch.utils.data.DataLoader(range(steps), num_workers=1, multiprocessing_context="fork"):
        model.weight.data = model.weight.data + pace
        diloco.step(tokens)
    if dies:  # with no `with` to tell the peer, as under the Trainer
        sys.exit(3)
    diloco.__exit__(None, None, None)
    return model


def apart(pace, steps, tokens=1, **options):
    """Like `drift`, but it waits for no peer that it remembers, and finds the weights best at 40."""
    model, StateMachine.remember = torch.nn.Linear(200, 200, bias=False), lambda *_: None
    torch.nn.init.zeros_(model.weight)
    options |= {"inner_steps": 4, "codec": "fp32", "outer_lr": 1, "outer_momentum": 0}
    options["val_loss"] = lambda: (model.weight - 40).abs().mean()
    with DiLoCo(model, torch.optim.SGD(model.parameters()), name="apart", **options) as diloco:
        for _ in diloco.batches(range(steps)):
            model.weight.data += pace
            diloco.step(tokens)
    return model


def terminated(number, block, **options):
    """Like `drift`, until its whole process group gets a signal after 6 steps, and another as it saves."""
    signal.signal(number, signal.SIG_DFL)  # The tests may run under nohup.
    model = torch.nn.Linear(200, 200, bias=False)
    torch.nn.init.zeros_(model.weight)
    options |= {"inner_steps": 4, "codec": "fp32", "outer_lr": 1, "outer_momentum": 0}
    diloco = DiLoCo(model, torch.optim.SGD(model.parameters()), name="drift", **options)
    save = LocalStore.save

    def save_under_fire(*args):
        signal.raise_signal(number)
        save(*args)

    with diloco if block else nullcontext(diloco.__enter__()):
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
        for step in diloco.batches(batches):
            model.weight.data += 1
            diloco.step()
            if step == 5:
                LocalStore.save = save_under_fire
                os.killpg(0, number)


def counter(slot, halt=None, **options):
    """Each step adds 1 to this peer's own weight, so a mean shows how many steps each update held.

    It writes a line of JSON for each step and round. `halt` is a round, a step in it, and a file: the script
    stands still there until the file exists, having made that name with .reached.
    """
    model, log = torch.nn.ParameterDict({"a": torch.zeros(3)}), options["dir"].with_suffix(".jsonl")

    def note(**facts):
        with log.open("a") as file:
            print(json.dumps(facts), file=file)

    def on_round(result):
        note(tokens=result.tokens, mean=result.mean["a"].tolist())

    options |= {"codec": "fp32", "outer_lr": 1, "outer_momentum": 0, "on_round": on_round}
    with DiLoCo(model, torch.optim.SGD(model.parameters()), name="counter", **options) as diloco:
        for _ in diloco.batches(itertools.count()):
            before = diloco.round
            model["a"].data[slot] += 1
            note(step=diloco.position)
            diloco.step()
            if diloco.round != before:
                note(round=diloco.round, weights=model["a"].tolist())
            if halt and not diloco.finished and [diloco.round + 1, diloco._worker.progress.steps] == halt[:2]:
                Path(halt[2]).with_suffix(".reached").touch()
                while not Path(halt[2]).exists():
                    time.sleep(0.01)
    return model


def ranked(**options):
    try:
        return _ranked(**options)
    except (Failure, RuntimeError) as error:  # The second is gloo's, when another rank has ended.
        print(error)
        return getattr(error, "exit_status", 1)


def _ranked(wrap=None, steps=99, mishap=None, **options):
    """One rank of a script, or with no `wrap` a plain one. Its batches follow from the step and `data`.

    `mishap` is a rank, a step and a signal's number, or 0 for an exception.
    """
    data, rank, ranks = options.pop("data", 0), 0, 1
    if wrap:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo")
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
    model[0].bias.requires_grad_(False)
    model.register_buffer("seen", torch.zeros(2))
    forward = torch.nn.parallel.DistributedDataParallel(model) if wrap == "ddp" else model
    if wrap == "fsdp":
        for module in (model[0], model):
            torch.distributed.fsdp.fully_shard(module)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
    with DiLoCo(forward, optimizer, name="ranked", **{"inner_steps": 4} | options) as diloco:
        for _ in diloco.batches(range(steps)):
            if mishap and mishap[:2] == [rank, diloco.position]:
                signal.raise_signal(mishap[2]) if mishap[2] else sys.exit(3)
            inputs = torch.randn(12, 6, generator=torch.Generator().manual_seed(data + diloco.position))[
                rank::ranks
            ]
            (forward(inputs) - inputs[:, :3]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.seen += 1
            with torch.no_grad():  # FSDP then holds gathered copies.
                model(inputs)
            diloco.step(len(inputs))
    weights = {
        name: whole(each).clone() for name, each in (*model.named_parameters(), *model.named_buffers())
    }
    save_file(weights, options["dir"].with_suffix(f".{rank}"))
    return 0
