"""Takes the gradient with which a core peer of a public run checks its volunteers' uploads.

The network thread asks for one in each round (sync/spot_checks.py), and `GradientSampler` answers on the main
thread, between steps. It reads as many validation sequences as fit in a small share of the time.
"""

import time
from typing import Self

import numpy as np

from peer.data.corpus import Corpus
from peer.data.stream_corpus import StreamCorpus
from peer.inner.loop import InnerLoop
from peer.inner.parameters import FlatParameters
from peer.outer.spot_check import Reference, choose_places, sample_of
from peer.runtime.models import CPU, ModelLoader
from peer.runtime.peer import PeerRuntime

SHARE_OF_TIME = 0.035
MIN_TOKENS = 256


class GradientSampler:
    def __init__(
        self,
        runtime: PeerRuntime,
        inner: InnerLoop,
        parameters: FlatParameters,
        corpus: Corpus | StreamCorpus,
    ) -> None:
        """The model's own weights are left as they are."""
        self._runtime, self._inner, self._parameters = runtime, inner, parameters
        self._sequences, self._corpus, self._random = (
            corpus.validation(),
            corpus.digest,
            np.random.default_rng(),
        )
        self._least = -(-MIN_TOKENS // self._sequences.shape[1])
        self._sequence_seconds, self._last_at = np.inf, time.monotonic()

    @classmethod
    def on_the_cpu(cls, runtime: PeerRuntime, models: ModelLoader, corpus: Corpus | StreamCorpus) -> Self:
        """With a model of its own, for an island or for a peer that does not train."""
        models, settings = models.fitted(runtime.settings, CPU)
        model = models.awaiting_state().model
        inner = InnerLoop(model, runtime.run.spec, CPU, settings, runtime.report)
        return cls(runtime, inner, FlatParameters(model), corpus)

    def reference(self) -> Reference | None:
        began, replica, parameters = time.monotonic(), self._runtime.replica, self._parameters
        places = choose_places(parameters.size, self._random)
        with replica.lock:
            if (shared := replica.snapshot) is None:
                return None
            commit, copies = shared.commit.id, parameters.copy_of(shared.state.weights)
            known = [shared.state.momentum[places]]
            if mean := replica.last_mean():
                known.append(sample_of(replica.encoding.of(shared.commit), mean, places))
        affordable = int(SHARE_OF_TIME * (began - self._last_at) / self._sequence_seconds)
        sequences = self._random.permutation(self._sequences)[: max(affordable, self._least)]
        with parameters.replaced_by(copies):
            gradient = self._inner.gradient(sequences, places)
        self._last_at, self._sequence_seconds = began, (time.monotonic() - began) / len(sequences)
        return Reference(commit, self._corpus, places, np.nan_to_num(gradient, posinf=0, neginf=0), known)
