"""`roundpen mcp`."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import anyio
import typer

from roundpen.agent.config import build_sandbox, load_config
from roundpen.backends.provider import provider_of
from roundpen.cli import options
from roundpen.cli.execute import live_view, until_interrupted
from roundpen.cli.statuses import FINISHED, INTERRUPTED
from roundpen.core.errors import SetupError, missing_extra
from roundpen.report.console import ConsoleView
from roundpen.sandbox.files.plans import plan_changes
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.io import HostIO, SessionIO
from roundpen.session.prompts import notices_of
from roundpen.tools.base import ToolContext

INPUTS_NAMED = 30


def mcp(
    inputs: options.Inputs = None,
    output_dir: options.OutputDir = None,
    config_file: options.Config = None,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    network: options.Network = None,
    allow_host: options.AllowHost = None,
) -> None:
    """Serve a sandbox's tools to an MCP host, over stdio. New and changed files are saved when it leaves."""
    if find_spec("mcp") is None:
        raise missing_extra("roundpen mcp", "mcp")
    settings = {"profile": sandbox, **options.sandbox_overrides(image, network, allow_host)}
    with live_view() as view:
        view.close()  # no agent runs here, so there are only lines to show
        if (provider := build_sandbox(load_config(config_file or {}, sandbox=settings))) is None:
            raise SetupError(f"{config_file} has no sandbox to serve. Name one with --sandbox.")
        work = partial(_serve, HostIO(provider, inputs, output_dir), output_dir, view)
        interrupted = anyio.run(until_interrupted, work, view)
    raise typer.Exit(INTERRUPTED if interrupted else FINISHED)


async def _serve(io: SessionIO, output_dir: Path | None, view: ConsoleView) -> None:
    from roundpen.tools.mcp_server import serve

    async with io.open() as opened:
        sandbox = opened.sandbox
        assert sandbox is not None
        files = sandbox.files
        context = ToolContext(sandbox=sandbox, agent_path="mcp", budget=None)
        baseline = await files.snapshot()
        _report("inputs", opened.inputs, view)
        try:
            async with provider_of(sandbox).open_tools(context) as tools:
                await serve(tools, context, _instructions(sandbox, opened.inputs, output_dir))
        finally:
            with anyio.CancelScope(shield=True):  # a host sends SIGTERM soon after it disconnects
                changes = plan_changes(baseline, await files.snapshot(), sandbox.workspace)
                _report("outputs", await io.hand_over(changes, files), view)


def _instructions(sandbox: Sandbox, inputs: Transfer, output_dir: Path | None) -> str:
    network, paths = provider_of(sandbox).network, inputs.paths
    reach = network if isinstance(network, str) else f"only {', '.join(network or ())}"
    fate = f"are saved to {output_dir.absolute()}" if output_dir else "are lost"
    lines = [
        f"These tools work in a sandbox, in {sandbox.workspace}. Network access: {reach}.",
        f"Files that you create or change there {fate} when this server is closed.",
        f"Input files: {', '.join(map(repr, paths[:INPUTS_NAMED]))}" if paths else "",
        f"and {len(paths) - INPUTS_NAMED:,} more" if len(paths) > INPUTS_NAMED else "",
    ]
    return "\n".join(filter(None, lines))


def _report(kind: str, transfer: Transfer, view: ConsoleView) -> None:
    if transfer.files:
        view.note(f"Copied the {kind}: {len(transfer.files):,} in all.", "dim")
    for text in notices_of(transfer, kind):
        view.note(text)
