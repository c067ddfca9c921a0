"""The `roundpen` command. Each of its commands has a file."""


def main() -> None:
    from roundpen.cli.app import main

    main()
