"""How much of a run's time its record may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

FREE_SECONDS = 2.0
SHARE = 0.1


class Allowance:
    """Counts the time that a run waits. What is done while the model thinks costs nothing."""

    def __init__(self) -> None:
        self._started, self._waited = time.monotonic(), 0.0

    @property
    def has_room(self) -> bool:
        return self._waited < FREE_SECONDS + SHARE * (time.monotonic() - self._started)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        since = time.monotonic()
        try:
            yield
        finally:
            self._waited += time.monotonic() - since
