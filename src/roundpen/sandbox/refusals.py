"""The connections that a sandbox was refused."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

#: A sandbox that is refused in a loop must not fill the disk through the audit log.
MAX_REPORTED = 1000
RECENT_KEPT = 100


class Refusal(NamedTuple):
    host: str
    port: int
    reason: str

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"The sandbox refused a connection to {host}:{self.port}: {self.reason}."


class Refusals:
    """The connections that one sandbox was refused. `listener` hears of each as it happens."""

    def __init__(self) -> None:
        self.count = 0
        self.listener: Callable[[Refusal], object] | None = None
        self._recent: deque[Refusal] = deque(maxlen=RECENT_KEPT)

    def add(self, refusal: Refusal) -> None:
        self.count += 1
        self._recent.append(refusal)
        if self.count == MAX_REPORTED:
            refusal = refusal._replace(reason=f"{refusal.reason}; later refusals are not recorded")
        if self.listener and self.count <= MAX_REPORTED:
            self.listener(refusal)

    def since(self, count: int) -> list[Refusal]:
        """The different ones since `count` had this value."""
        return list(dict.fromkeys(list(self._recent)[count - self.count :])) if count < self.count else []
