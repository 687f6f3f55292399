"""Measures the shared weights on held-out text."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from peer.config.spec import RunSpec
from peer.protocol.commit import Head
from peer.training.inner import InnerLoop
from peer.types import Evaluated, Event


class Evaluator:
    def __init__(
        self,
        spec: RunSpec,
        inner: InnerLoop,
        validation: Callable[[], NDArray[np.int64]],
        report: Callable[[Event], None],
    ) -> None:
        self._spec, self._inner, self._validation, self._report = spec, inner, validation, report
        self._evaluated: str | None = None

    @property
    def is_new(self) -> bool:
        return self._evaluated is None

    def is_due(self, head: Head) -> bool:
        return head.round % self._spec.eval.every_rounds == 0 and head.state != self._evaluated

    def evaluate(self, head: Head) -> None:
        """The model must be computing with this head's weights."""
        if head.state != self._evaluated:
            self._evaluated = head.state
            self._report(Evaluated(head.round, self._inner.evaluate(self._validation())))
