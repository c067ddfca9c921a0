"""The flags that say where a session's inputs, outputs and record are."""

from dataclasses import dataclass
from pathlib import Path

from roundpen.cli import options


@dataclass(frozen=True, kw_only=True)
class SessionFlags:
    inputs: options.Inputs = None
    output_dir: options.OutputDir = None
    runs_dir: options.RunsDir = Path("runs")
    checkpoints: options.Checkpoints = True
    trust: options.Trust = False


#: The default of a command's parameter `session_flags`.
NO_SESSION_FLAGS = SessionFlags()
