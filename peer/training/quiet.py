"""Keeps transformers' advice and progress bars off the terminal, which shows the run's own."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging import CRITICAL

from transformers.utils import logging


@contextmanager
def quiet() -> Iterator[None]:
    """Cheap only inside another: changing a level visits every logger, and takes 2% of a `tiny` step."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        if (verbosity := logging.get_verbosity()) != CRITICAL:
            logging.set_verbosity(CRITICAL)
            undo.callback(logging.set_verbosity, verbosity)
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield
