"""The `roundpen` command. Each of its commands has a file."""

import gc
import threading

STARTING_SECONDS = 5


def main() -> None:
    # Imports make some 400,000 objects that live to the end, and the collector would search them again and again.
    gc.disable()
    timer = threading.Timer(STARTING_SECONDS, gc.enable)
    timer.daemon = True
    timer.start()

    from roundpen.cli.app import main

    main()
