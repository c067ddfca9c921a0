"""A lock for slow work that sessions share, such as building an image."""

import hashlib
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from roundpen.core.host import AS_IT_IS, IS_WINDOWS, try_lock, user_id


@asynccontextmanager
async def one_at_a_time(key: str) -> AsyncIterator[None]:
    """Exclude every other task and process of this user that names the same key."""
    name = f"roundpen-{user_id()}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.lock"
    path = os.path.join(tempfile.gettempdir(), name)
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | AS_IT_IS, 0o600)
        if try_lock(descriptor) and os.fstat(descriptor).st_nlink:  # the last holder may have just removed it
            break
        os.close(descriptor)
        await anyio.sleep(0.05)
    try:
        yield
    finally:
        if not IS_WINDOWS:  # which cannot remove an open file
            os.unlink(path)
        os.close(descriptor)
