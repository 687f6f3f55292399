"""Measures how local text is prepared for training, on generated files of any size."""

import json
import random
import re
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from itertools import accumulate
from multiprocessing import get_context
from os import getpid
from pathlib import Path

from peer.data.bundle import bundle_of
from peer.data.corpus import open_corpus
from peer.data.tokenizer import Tokenizer


def generate(path: Path, size: int) -> None:
    """Documents of about 2 kB, as in C4, of made-up words with Zipf's frequencies."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase + "é", k=rng.randint(2, 8))) for _ in range(50_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    texts = [" ".join(rng.choices(words, cum_weights=weights, k=350)) + ".\n" for _ in range(2000)]
    if path.suffix == ".jsonl":
        texts = [json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts)]
    records = [text.encode() for text in texts]
    with path.open("wb") as file:
        while size > 0:
            size -= file.write(rng.choice(records))


def prepare(path: Path, bundle: bytes | None) -> tuple[int, float, float]:
    """Tokens, wall seconds and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    corpus = open_corpus([str(path)], "utf-8", 1024, path.parent / "cache", tokenizer=Tokenizer(bundle))
    return corpus.tokens, time.perf_counter() - wall, time.process_time() - cpu


def process_id() -> int:
    """To call this, a worker imports this module. So the imports count in its memory before it starts."""
    return getpid()


def anonymous_megabytes(pid: int) -> float:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def measure(path: Path, bundle: bytes | None) -> str:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pid = pool.submit(process_id).result()
        idle = peak = anonymous_megabytes(pid)
        job = pool.submit(prepare, path, bundle)
        while wait([job], timeout=0.01).not_done:
            peak = max(peak, anonymous_megabytes(pid))
        tokens, wall, cpu = job.result()
    return f"{tokens:,} | {wall:.1f} | {cpu:.1f} | {peak:.0f} | {idle:.0f}"


def preparing(tokenizer: str, megabytes: list[int]) -> None:
    """Time and peak memory of preparing local text.

    Each case runs in a fresh process, with an empty cache. Memory is anonymous memory, sampled every 10 ms:
    the pages of cached and mapped files are the kernel's to drop. It needs Linux, and disk for four times
    the largest size.
    """
    bundle = None if tokenizer == "bytes" else bundle_of(tokenizer)
    print("| Format | MB | Tokens | Wall s | CPU s | Peak MB | MB before |\n" + "|---" * 7 + "|")
    for kind in ("txt", "jsonl"):
        for size in megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"corpus.{kind}")
                generate(path, size * 10**6)
                print(f"| {kind} | {size} | {measure(path, bundle)} |", flush=True)
