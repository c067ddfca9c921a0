"""From a command's flags to its session: a new one, or one that goes on with a recorded run."""

import atexit
import gc
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import typer

from roundpen.agent.agent import Agent
from roundpen.agent.config import AgentConfig, build_agent, load_config
from roundpen.agent.config.headers import with_header_values, without_header_values
from roundpen.agent.sessions import recorder_of
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.cli import options
from roundpen.cli.agent_flags import AgentFlags
from roundpen.cli.model_flags import ModelFlags, how_to_name_a_model
from roundpen.cli.questions import Questions
from roundpen.cli.session_flags import SessionFlags
from roundpen.core.errors import SetupError
from roundpen.core.events import Listener
from roundpen.core.modes import Redaction
from roundpen.core.plugins import loaded_plugins
from roundpen.runs.bundle import RunBundle
from roundpen.runs.trust import config_concerns, refuse
from roundpen.session.session import Session


@dataclass(frozen=True, kw_only=True)
class Launch:
    """All that is needed to make a session. With `resume` it goes on with that run, or branches it `at_turn`."""

    config: AgentConfig
    confirm: bool
    inputs: list[str] | None
    output_dir: Path | None
    checkpoints: bool
    runs_dir: Path | None = None
    redaction: Redaction | None = None
    resume: Path | None = None
    at_turn: int | None = None

    @classmethod
    def of(
        cls,
        context: typer.Context,
        flags: AgentFlags,
        model_flags: ModelFlags,
        given: SessionFlags,
        *,
        is_continued: bool,
        record: bool,
        redaction: Redaction | None,
    ) -> Self:
        """A new run, or with `is_continued` the latest one."""
        if is_continued:
            if not record or redaction not in (None, "none"):
                raise SetupError(
                    "--continue adds to a full record, so it takes no --no-record or --redaction."
                )
            return cls.resuming(options.latest_run(given.runs_dir), context, flags, model_flags, given)
        config = load_config(flags.config_file or {})
        config = load_config(config, model=_model(config, context, flags, model_flags), **flags.overrides())
        if not config.model.name:
            advice = how_to_name_a_model(context.info_name or "run", config.model.given())
            raise SetupError(f"Name a model with --model or ROUNDPEN_MODEL, or try `roundpen demo`. {advice}")
        return cls(
            config=config,
            confirm=flags.confirm,
            inputs=given.inputs,
            output_dir=given.output_dir,
            checkpoints=given.checkpoints,
            runs_dir=given.runs_dir if record else None,
            redaction=redaction,
        )

    @classmethod
    def resuming(
        cls,
        run: Path,
        context: typer.Context,
        flags: AgentFlags,
        model_flags: ModelFlags,
        given: SessionFlags,
        default: Mapping[str, object] | None = None,
    ) -> Self:
        """The flags replace the run's stored settings, or `default` if it has none."""
        bundle = RunBundle.open(run)
        bundle.check_is_complete("resumed")
        request, is_trusted = bundle.manifest.request or {}, given.trust or bundle.is_own
        config = load_config(flags.config_file) if flags.config_file else _stored_config(bundle, default)
        model = _model(config, context, flags, model_flags)
        if flags.sandbox:
            config = config.model_copy(update={"sandbox": {}})
        if not (is_trusted or flags.config_file):
            replaced = {f"model.{key}" for key, value in model.items() if value}
            concerns = {key: value for key, value in config_concerns(config.given()) if key not in replaced}
            refuse(
                concerns, "To allow that, add --trust. Or give your own --config, --sandbox or --base-url."
            )
        config = load_config(config, name=bundle.manifest.agent, model=model, **flags.overrides())
        output_dir = given.output_dir
        if output_dir is None and is_trusted and isinstance(folder := request.get("output_dir"), str):
            output_dir = Path(folder)
        return cls(
            config=with_header_values(config),
            confirm=bool(flags.confirm or request.get("confirm")),
            inputs=given.inputs,
            output_dir=output_dir,
            checkpoints=given.checkpoints,
            resume=bundle.path,
        )

    def agent(self, questions: Questions, sandbox: CodeExecToolProvider | None = None) -> Agent:
        """`sandbox` stands in for the config's."""
        atexit.register(_shorten_exit, self.config)
        approve = questions.confirm if self.confirm else None
        return build_agent(Agent, self.config, sandbox=sandbox, ask=questions.ask, approve=approve)

    def session(self, agent: Agent, on_event: Listener, task: str | None = None) -> Session:
        """A new run stores its config and its `task`, so that a resume needs neither."""
        session = agent.session(
            input_files=self.inputs,
            output_dir=self.output_dir,
            runs_dir=self.runs_dir,
            resume=self.resume,
            at_turn=self.at_turn,
            redaction=self.redaction,
            checkpoints=self.checkpoints,
            on_event=on_event,
        )
        if self.resume is None or self.at_turn is not None:
            recorder_of(session).request |= {"task": task, **self.stored}
        return session

    @property
    def stored(self) -> dict[str, object]:
        """The settings that a new run keeps in its request."""
        return {"config": without_header_values(self.config), "confirm": self.confirm}


def _shorten_exit(config: AgentConfig) -> None:
    """Spare Python the slow work of taking each module apart, unless a user's code may count on that to close files."""
    if not (_names_tools(config) or loaded_plugins):
        gc.freeze()


def _names_tools(config: AgentConfig) -> bool:
    return bool(config.tools) or any(map(_names_tools, config.sub_agents))


def _model(
    config: AgentConfig, context: typer.Context, flags: AgentFlags, model_flags: ModelFlags
) -> dict[str, object]:
    gives_way = config.model.name and options.is_from_environment(context, "model")
    return {"name": None if gives_way else flags.model, **model_flags.given()}


def _stored_config(bundle: RunBundle, default: Mapping[str, object] | None) -> AgentConfig:
    """Checked against the schema alone, which opens no file that it names."""
    if (stored := (bundle.manifest.request or {}).get("config", default)) is None:
        raise SetupError(
            "This run was not started by `roundpen run`, so it does not hold its agent. Give one with --config, "
            "or resume it from Python: agent.session(resume=...)."
        )
    try:
        return AgentConfig.model_validate(stored)
    except ValueError:
        raise SetupError(f"The config in {bundle.path} is damaged. Give one with --config.") from None
