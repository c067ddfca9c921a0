"""A lock for slow work that sessions share, such as building an image."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio


@asynccontextmanager
async def one_at_a_time(key: str) -> AsyncIterator[None]:
    """Exclude every other task and process of this user that names the same key."""
    name = f"roundpen-{os.getuid()}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.lock"
    path = os.path.join(tempfile.gettempdir(), name)
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:  # or else the last holder has just removed it
                break
        except BlockingIOError:
            pass
        os.close(descriptor)
        await anyio.sleep(0.05)
    try:
        yield
    finally:
        os.unlink(path)
        os.close(descriptor)
