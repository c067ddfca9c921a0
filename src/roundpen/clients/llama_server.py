"""A program that serves one GGUF file on loopback, for as long as the process that started it wants.

It reads its settings as a line of JSON, and prints the server's address. More input, the end of its input
or the death of its parent stops it. The server runs in a child, which can be killed even while a model loads.
"""

import json
import os
import select
import signal


def serve(path: str, context_window: int, key: str) -> None:
    address = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever llama.cpp prints belongs in the log

    import xllamacpp

    settings = xllamacpp.CommonParams()
    settings.model.path, settings.n_ctx = path, context_window
    settings.hostnames, settings.port, settings.api_keys, settings.ui = ["127.0.0.1"], 0, [key], False
    settings.cache_ram_mib = 0
    server = xllamacpp.Server(settings)
    print(server.listening_address, file=address, flush=True)
    while True:
        signal.pause()


def main() -> None:
    parent = os.getppid()
    with open(0, "rb", buffering=0, closefd=False) as stdin:  # a buffer could swallow the order to stop
        settings = json.loads(stdin.readline())
    if (server := os.fork()) == 0:
        serve(**settings)
    os.close(1)  # so that the parent sees the end of the output if the server dies
    while os.getppid() == parent and not select.select([0], [], [], 1)[0]:
        pass
    os.kill(server, signal.SIGKILL)
    os.waitpid(server, 0)


if __name__ == "__main__":
    main()
