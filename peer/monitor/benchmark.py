"""Times the parts of a round on this machine, for `peer.check`, and measures the memory that they take.

It runs a peer's own code on the run's own text: training steps, evaluation, the codec and the outer step. The
weights are random. It runs on the main thread. The fields of its results are
those of `measured` in `peer.check --json`, and users' scripts rely on them.
"""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.data.packing import TextSpan, text_spans
from peer.inner.loop import InnerLoop
from peer.model.device import (
    STATE_BYTES,
    choose_device,
    machine_bytes,
    require_room_for_state,
    set_up_processor,
)
from peer.model.forward import check_trainable
from peer.model.frozen import FrozenDtype
from peer.model.memory import ModelSizes
from peer.outer.aggregate import Aggregator
from peer.outer.encoding import STATE_CHUNK_VALUES, Encoding
from peer.outer.optimizer import TENSORS, Rates, SharedState, build_outer_optimizer
from peer.outer.update import Update
from peer.report.display import Display
from peer.runtime.assets import RunAssets
from peer.runtime.launch import ResolvedRun
from peer.runtime.models import CPU, ModelLoader
from peer.runtime.trainer import SampleGenerator
from peer.storage.checkpoints import size_of

TIMED_SECONDS = 3.0  # of training steps
TIMED_VALUES = 2**23  # of the codec and the outer step
PREVIEWED_SEQUENCES = 3


@dataclass(frozen=True)
class TrainingSpeed:
    device: str
    precision: str
    frozen_dtype: str | None  # None without adapters
    micro_batch_size: int
    gradient_checkpointing: bool
    threads: int
    step_seconds: float
    timed_sequences: int  # of a step's. A long step is timed in part, and scaled up.
    tokens_per_step: float  # that are learnt
    evaluation_seconds: float
    text: str
    preview: list[list[TextSpan]]


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int
    machine_bytes: int
    gpu_peak_bytes: int | None
    gpu_bytes: int | None
    # Calculated: the smallest GPU that can train, by --frozen-dtype. Without adapters there is only fp32.
    least_gpu_bytes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class MachineBenchmark:
    parameters: int  # that are trained
    gradient_bytes: int
    codec_seconds: float  # to average an update, which overlaps with its transfer
    outer_seconds: float  # to encode an update, and for the outer step and the state hash
    training: TrainingSpeed | None  # None with --no-train or --reachable
    memory: MemoryUse


def benchmark_machine(
    resolved: ResolvedRun, spec: RunSpec, settings: MachineSettings, display: Display, *, build: bool = True
) -> MachineBenchmark:
    """Raises what `peer.run` would for text that can't be read or a model that doesn't fit.

    Without `build`, nothing as large as the model is made. No step is then timed, and memory is calculated.
    """
    set_up_processor(settings.threads)
    loader = ModelLoader(spec, resolved.folder.frozen, display)
    if not settings.no_train:
        loader.require_buildable()
    encoding = Encoding(spec.outer, size_of(loader.layout()), spec.model.buffer_values)
    seconds, training = _time_sync(spec, encoding.values), None
    if build:
        require_room_for_state(encoding.values)
    if settings.no_train:
        memory = _memory(None)
        memory = replace(memory, peak_bytes=memory.peak_bytes + STATE_BYTES * encoding.values)
    else:
        sizes = ModelSizes.of(loader.outline(), spec)
        if build:
            trainer = _TimedTrainer(resolved, spec, settings, display)
            # Held while it trains, as a peer holds the shared state, so that the peak of memory is a peer's.
            _state = np.ones((len(TENSORS), encoding.values), np.float32)
            training, memory = trainer.measure(), _memory(trainer.device)
        else:
            memory = MemoryUse(sizes.host_bytes(loader.fitted(settings, CPU)[1]), machine_bytes(), None, None)
        dtypes: list[FrozenDtype] = ["bf16", "nf4"] if spec.model.lora else ["fp32"]
        memory = replace(memory, least_gpu_bytes={each: sizes.least_gpu_bytes(each) for each in dtypes})
    return MachineBenchmark(encoding.parameters, encoding.usual_bytes(1)[0], *seconds, training, memory)


class _TimedTrainer:
    """The parts of a trainer that take time: the model, the inner loop and the text."""

    def __init__(
        self, resolved: ResolvedRun, spec: RunSpec, settings: MachineSettings, display: Display
    ) -> None:
        self._spec = spec  # as the owner has changed it. Peers know the run's files by the original.
        self._display = display
        self.device = choose_device(settings.device, lambda text: display.say(f"warning: {text}"))
        self._assets = RunAssets(resolved, settings, display)
        check_trainable(self._spec, self._assets.tokenizer.size, self.device)
        corpus = self._assets.open_corpus()
        self._sequences = corpus.validation()  # Laid out like all the others, and already here.
        self._evaluated = len(self._assets.validation().sequences)
        loader, self._settings = ModelLoader(self._spec, resolved.folder.frozen, display).fitted(
            settings, self.device
        )
        self._inner = InnerLoop(loader.hollow().model, self._spec, self.device, self._settings, display.show)
        prompts, tokenizer = self._spec.eval.prompts[:1], self._assets.tokenizer
        self._sampler = SampleGenerator(self._inner, tokenizer, prompts, chats=bool(corpus.chats))
        self._micro_batch = self._settings.micro_batch_size or 1

    def measure(self) -> TrainingSpeed:
        spec, sequences = self._spec, self._sequences
        self._display.say(f"timing steps on {self.device}")
        step_seconds, timed = self._time_step()
        evaluated = sequences[: self._micro_batch]
        evaluation_seconds = _seconds(partial(self._inner.evaluate, evaluated)) * self._evaluated
        writing_seconds = _seconds(partial(self._sampler.samples, 0)) * len(spec.eval.prompts)
        shown = sequences[:: -(-len(sequences) // PREVIEWED_SEQUENCES)]
        return TrainingSpeed(
            device=str(self.device),
            precision=self._inner.precision,
            frozen_dtype=self._settings.frozen_dtype if spec.model.lora else None,
            micro_batch_size=min(self._micro_batch, spec.inner.batch_size),
            gradient_checkpointing=self._settings.gradient_checkpointing,
            threads=torch.get_num_threads(),
            step_seconds=step_seconds,
            timed_sequences=timed,
            tokens_per_step=self._inner.tokens_per_step * float((sequences >= 0).mean()),
            evaluation_seconds=evaluation_seconds / len(evaluated) + writing_seconds,
            text=str(self._assets),
            preview=[text_spans(sequence, self._assets.tokenizer) for sequence in shown.tolist()],
        )

    def _time_step(self) -> tuple[float, int]:
        """Returns the seconds of a whole step, and the number of sequences that were timed.

        A whole step can take hours on the wrong machine, so batches grow only until one takes a while.
        """
        whole = self._spec.inner.batch_size
        size = min(self._micro_batch, whole)
        self._step(size)  # The first allocates, and perhaps compiles.
        while (seconds := self._step(size)) < TIMED_SECONDS / 2 and size < whole:
            size = min(2 * size, whole)
        timings = [seconds]
        while sum(timings) < TIMED_SECONDS and len(timings) < self._spec.inner.steps:
            timings.append(self._step(size))
        return sum(timings) / len(timings) * whole / size, size

    def _step(self, size: int) -> float:
        batch: NDArray[np.int64] = np.resize(self._sequences, (size, self._spec.data.seq_len))
        began = time.perf_counter()
        loss = self._inner.step(batch, 0, 0.0, lambda: False)
        assert loss is not None
        loss.item()  # Waits for the device.
        return time.perf_counter() - began


def _time_sync(spec: RunSpec, values: int) -> tuple[float, float]:
    """Returns `codec_seconds` and `outer_seconds`. A large model is timed in part, and scaled up."""
    encoding = Encoding(spec.outer, min(values, TIMED_VALUES))
    state = SharedState(*np.ones((len(TENSORS), encoding.values), np.float32))
    local = torch.from_numpy(np.random.default_rng(0).standard_normal(STATE_CHUNK_VALUES, np.float32))
    aggregator, average = Aggregator(encoding, [1]), bytearray(encoding.nbytes)

    def reduce() -> None:
        update = Update(encoding).encode(state.weights, lambda start, stop: local[: stop - start])
        for chunk in range(encoding.chunks):
            piece = aggregator.mean(chunk, [update.chunk(chunk)])
            encoding.put(average, chunk, piece)

    step = partial(build_outer_optimizer(spec.outer, encoding).step, state, average, Rates(0.7, 0.9))
    return _seconds(reduce) * values / encoding.values, _seconds(step) * values / encoding.values


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _memory(device: torch.device | None) -> MemoryUse:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if device is None or device.type != "cuda":
        return MemoryUse(peak, machine_bytes(), None, None)
    whole = torch.cuda.get_device_properties(device).total_memory
    return MemoryUse(peak, machine_bytes(), torch.cuda.max_memory_reserved(device), whole)
