"""Roundpen runs LLM agents that write and run code in a sandbox.

The whole public API is listed in `__init__.pyi`. A name's module is imported when the name is first used, so
that a program pays only for the SDKs that it needs.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
