"""Putting a session together: the one place that chooses its recorder and where its files come from."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from roundpen.core.errors import SetupError
from roundpen.recording.base import Recorder, redaction_of
from roundpen.runs.bundle import RunBundle
from roundpen.sandbox.values import encode_variables
from roundpen.session.io import HostIO, SessionIO
from roundpen.session.session import Session
from roundpen.session.settings import AgentSettings, SessionOptions
from roundpen.session.state import SharedState
from roundpen.session.subagents.tool import check_tree

if TYPE_CHECKING:
    from roundpen.recording.repair.recorder import RepairingRecorder
    from roundpen.recording.rerun import Redone


def build_session(
    agent: AgentSettings, options: SessionOptions, custom: tuple[Recorder, SessionIO] | None = None
) -> Session:
    """Make the root session of a tree of agents.

    A benchmark passes its own recorder and files as `custom`, since a task's sandbox outlasts the session.
    """
    if custom is None:
        check_tree(agent, has_sandbox=agent.sandbox is not None, depth_left=options.max_depth)
    if options.variables and agent.sandbox is None:
        raise SetupError("There are variables but no sandbox to put them in. Add one to the agent's tools.")
    variables = encode_variables(options.variables) if options.variables else None
    recorder, io = custom or _recorder_and_io(agent, options)
    listeners = [options.on_event] if options.on_event else []
    return Session(
        agent, io, SharedState(recorder, listeners, int(options.max_children)), variables=variables
    )


def build_repair(
    agent: AgentSettings,
    options: SessionOptions,
    run: RunBundle,
    on_call: "Callable[[Redone], object] | None" = None,
) -> "tuple[Session, RepairingRecorder]":
    """Make the session that repairs a run, and the recorder that leads it. This blocks."""
    from roundpen.recording.repair.recorder import RepairingRecorder

    check_tree(agent, has_sandbox=True, depth_left=options.max_depth)
    recorder = RepairingRecorder(run, replace(options, redaction=redaction_of(agent)), on_call)
    return build_session(agent, options, (recorder, recorder.io_for(agent, options))), recorder


def _recorder_and_io(agent: AgentSettings, options: SessionOptions) -> tuple[Recorder, SessionIO]:
    """The recorders that write a bundle are imported only here, as a session without one starts sooner."""
    options = replace(options, redaction=options.redaction or redaction_of(agent))
    if options.resume is None and options.at_turn is not None:
        raise SetupError("at_turn is a turn of a recorded run. Name that run with resume.")
    if options.resume is not None:
        from roundpen.recording.branch import BranchingRecorder
        from roundpen.recording.resume.recorder import ResumingRecorder

        resuming = (
            ResumingRecorder(options.resume, options)
            if options.at_turn is None
            else BranchingRecorder(options.resume, options.at_turn, options)
        )
        return resuming, resuming.io_for(agent, options)
    if options.runs_dir is not None:
        from roundpen.recording.recorder import BundleRecorder

        recorder = BundleRecorder(options.runs_dir, options)
        return recorder, recorder.io_for(agent, options)
    return Recorder(options), HostIO(agent.sandbox, options.input_files, options.output_dir)


def recorder_of(session: Session) -> Recorder:
    recorder = session._state.shared.hooks
    assert isinstance(recorder, Recorder)
    return recorder
