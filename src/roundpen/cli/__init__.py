"""The `roundpen` command. Each of its commands has a file."""

import atexit
import gc
import sys
import threading

from roundpen.cli.lazy_packages import LazyPackages

STARTING_SECONDS = 5


def main() -> None:
    # Imports make some 400,000 objects that live to the end, and the collector would search them again and again.
    gc.disable()
    timer = threading.Timer(STARTING_SECONDS, gc.enable)
    timer.daemon = True
    timer.start()
    # At the exit, Python may close a file before its buffer, unless a collection has put the two in order.
    atexit.register(gc.collect)
    # The SDK's 570 modules of types are most of its import, and Roundpen's own clients use none.
    sys.meta_path.insert(0, LazyPackages("openai.types"))

    from roundpen.cli.app import main

    main()
