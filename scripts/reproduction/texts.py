"""The text that the experiments train on, and the part of it that no peer ever sees."""

import itertools
import sysconfig
from dataclasses import dataclass
from pathlib import Path

BLOCK_LINES = 40
HELD_OUT_BYTES = 128_000  # eight times what peers hold out, since differences of 0.3% matter here
KIND_BYTES = 800_000


@dataclass(frozen=True)
class Texts:
    train: dict[str, Path]
    held_out: dict[str, bytes]


KINDS = ("prose", "html", "python", "c")


def prepare(docs: Path, folder: Path) -> Texts:
    """`manual` is all of Python's documentation. The four kinds are of equal size."""
    paths = sysconfig.get_paths()
    sources = {
        "manual": docs.glob("_sources/**/*.txt"),
        "prose": docs.glob("_sources/howto/*.txt"),
        "html": docs.glob("reference/*.html"),
        "python": Path(paths["stdlib"]).glob("[a-z]*.py"),
        "c": Path(paths["include"]).rglob("*.h"),
    }
    sources["prose"] = itertools.chain(sources["prose"], docs.glob("_sources/tutorial/*.txt"))
    folder.mkdir(parents=True, exist_ok=True)
    texts = Texts({}, {})
    for name, files in sources.items():
        text = b"".join(path.read_bytes() for path in sorted(files))
        if len(text) < (10_000_000 if name == "manual" else KIND_BYTES):
            raise SystemExit(
                f"error: found only {len(text):,} bytes of {name}. Install Debian's python3.11-doc and "
                "python3-dev, or unpack Python's HTML documentation and pass that folder as --docs"
            )
        if name in KINDS:
            text = text[: text.rindex(b"\n", 0, KIND_BYTES)]
        train, texts.held_out[name] = _split(text, HELD_OUT_BYTES // (len(KINDS) if name in KINDS else 1))
        texts.train[name] = folder / f"{name}.txt"
        texts.train[name].write_bytes(train)
    return texts


def _split(text: bytes, held_out_bytes: int) -> tuple[bytes, bytes]:
    lines = text.splitlines(keepends=True)
    blocks = [b"".join(lines[at : at + BLOCK_LINES]) for at in range(0, len(lines), BLOCK_LINES)]
    every = len(text) // held_out_bytes
    return b"".join(block for i, block in enumerate(blocks) if i % every), b"".join(blocks[::every])
