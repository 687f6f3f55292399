"""Measures the learnt tokens a second of the inner loop under each data.packing, on short chats.

    python scripts/benchmark_packing.py [--device cuda] [--compile] [--config NAME] [KEY=VALUE ...]

The layouts take turns, and a CPU is timed by one thread's own clock, so that other work matters little.
"""

import argparse
import statistics
import time

import numpy as np

import peer.model  # noqa: F401  It must load before transformers does.

# isort: split
import torch

from peer.config.loading import load_spec, override
from peer.config.machine import MachineSettings
from peer.data.conversations import conversation
from peer.data.packing import SequencePacker
from peer.data.tokenizer import Tokenizer
from peer.inner.loop import InnerLoop
from peer.report.display import Display, SafeStream
from peer.runtime.assets import ModelLoader
from peer.runtime.launch import complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="tiny")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--steps", default=20, type=int)
    parser.add_argument("sets", nargs="*")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    clock = time.process_time if flags.device.type == "cpu" else time.perf_counter

    spec, bundle = complete(load_spec(flags.config, flags.sets), own_data=True)
    tokenizer, shape = Tokenizer(bundle), (spec.inner.batch_size, spec.data.seq_len)
    model = ModelLoader(spec, None, Display(0, SafeStream(None))).hollow().model
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "On Tuesdays at seven."}]
    chats = [conversation(turns, "")] * (shape[0] * shape[1] // 16)
    cases = {}
    for packing in dict.fromkeys(["joined", spec.data.packing, "padded"]):
        tokens = np.concatenate(list(SequencePacker(tokenizer, shape[1], packing).lay_out(chats)))
        settings, run = MachineSettings(compile=flags.compile), override(spec, [f"data.packing={packing}"])
        batch = np.resize(tokens, shape).astype(np.int64)
        cases[packing] = InnerLoop(model, run, flags.device, settings, print), batch, []
    for _ in range(1 + flags.steps):
        for loop, batch, laps in cases.values():
            began = clock()
            loop.step(batch, 0, 0.0, lambda: False).item()
            laps.append(clock() - began)
    for packing, (_, batch, laps) in cases.items():
        rate = batch.size / statistics.median(laps[1:])
        print(f"{packing}: {rate:,.0f} tokens a second, {rate * (batch >= 0).mean():,.1f} learnt")


if __name__ == "__main__":
    main()
