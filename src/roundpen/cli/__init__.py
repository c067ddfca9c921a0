"""The `roundpen` command. Each of its commands has a file."""

import gc


def main() -> None:
    # Imports make several 100,000 objects that live to the end. At Python's usual threshold, the collector
    # would search them again and again.
    gc.set_threshold(100_000)

    from roundpen.cli.app import main

    main()
