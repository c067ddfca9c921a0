"""A run as a trajectory in the Agent Trajectory Interchange Format, which Harbor reads."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import roundpen
from roundpen.core import events
from roundpen.core.messages import Image
from roundpen.core.usage import Usage
from roundpen.runs.manifest import Manifest
from roundpen.runs.transcript import Aside, Call, Transcript, Turn

VERSION = "ATIF-v1.8"
SUFFIXES = {"image/png": "png", "image/jpeg": "jpg", "image/gif": "gif", "image/webp": "webp"}

Json = dict[str, Any]


class Trajectory:
    """The format holds images by path, so `images` are files to put in `image_folder`, beside the `document`."""

    def __init__(self, manifest: Manifest, root: Transcript, image_folder: str) -> None:
        self.images: dict[str, bytes] = {}
        self._manifest, self._image_folder = manifest, image_folder
        self.document = self._of(root)
        self.document["extra"]["status"] = manifest.status

    def _of(self, agent: Transcript) -> Json:
        steps = [{"step_id": number, **step} for number, step in enumerate(self._steps(agent), 1)]
        tools = [{"type": "function", "function": tool.model_dump()} for tool in agent.start.tools]
        totals = {f"total_{name}": value for name, value in _metrics(agent.total_usage).items()}
        ending, command = agent.runs[-1].end, agent.start.command
        version = self._manifest.versions.get("roundpen", roundpen.__version__)
        return _given(
            schema_version=VERSION,
            session_id=self._manifest.run_id,
            trajectory_id=self._id(agent),
            agent={
                "name": agent.name if command else "roundpen",
                "version": "unknown" if command else version,
                "model_name": agent.start.model,
                "tool_definitions": tools,
                "extra": _given(path=agent.path, command=command),
            },
            steps=steps,
            final_metrics={**totals, "total_steps": len(steps)},
            subagent_trajectories=[self._of(child) for child in agent.children.values() if child.turns]
            or None,
            extra=_given(
                status=agent.runs[-1].status, answer=ending and ending.answer, error=ending and ending.error
            ),
        )

    def _id(self, agent: Transcript) -> str:
        return f"{self._manifest.run_id}/{agent.path}"

    def _steps(self, agent: Transcript) -> Iterator[Json]:
        yield from self._asides(agent, agent.opening)
        for run in agent.runs:
            if not any(isinstance(each, events.MessageAdded) for each in run.opening):
                yield _step("user", run.start, run.start.task)
            yield from self._asides(agent, run.opening)
            for turn in run.turns:
                yield from self._asides(agent, turn.before)
                if turn.replied:
                    yield _reply(agent, turn.replied) | self._actions(turn)
                yield from self._asides(agent, turn.after)

    def _asides(self, agent: Transcript, asides: Iterable[Aside]) -> Iterator[Json]:
        for event in asides:
            match event:
                case events.MessageAdded(message=message):
                    source = {"user": "user", "assistant": "agent"}.get(message.role, "system")
                    step = _step(
                        source, event, self._content(message.content, getattr(message, "images", ()))
                    )
                    yield step | (
                        {"is_copied_context": True} if message.role in ("assistant", "tool") else {}
                    )
                case events.ModelReplied():
                    yield _reply(agent, event) | {"extra": {"purpose": event.purpose}}
                case events.ContextCompacted(summarised=summarised):
                    text = "Older turns were summarised." if summarised else "Long results were shortened."
                    yield _step("system", event, text) | {"extra": {"event": event.type}}
                case events.AgentResumed():
                    yield _step("system", event, "The run was resumed.") | {"extra": {"event": event.type}}

    def _actions(self, turn: Turn) -> Json:
        calls = [
            _given(
                tool_call_id=call.request.id,
                function_name=call.request.name,
                arguments=call.request.arguments,
                extra=_given(malformed=call.request.malformed) or None,
            )
            for call in turn.calls
        ]
        results = [self._result(call) for call in turn.calls if call.end or call.child]
        return _given(
            tool_calls=calls or None,
            observation={"results": results} if results else None,
        )

    def _result(self, call: Call) -> Json:
        children = [each.child for each in (call, *call.cell_calls) if each.child and each.child.turns]
        return _given(
            source_call_id=call.request.id,
            content=call.end and self._content(call.output, call.images),
            subagent_trajectory_ref=[{"trajectory_id": self._id(child)} for child in children] or None,
            extra=_given(
                outcome=call.outcome,
                duration=call.end and call.end.duration,
                calls_from_code=len(call.cell_calls) or None,
            ),
        )

    def _content(self, text: str, images: Iterable[Image]) -> str | list[Json]:
        parts = [self._image(image) for image in images if image.media_type in SUFFIXES]
        return [{"type": "text", "text": text}, *parts] if parts else text

    def _image(self, image: Image) -> Json:
        name = f"{hashlib.sha256(image.data).hexdigest()[:16]}.{SUFFIXES[image.media_type]}"
        self.images[name] = image.data
        return {
            "type": "image",
            "source": {"media_type": image.media_type, "path": f"{self._image_folder}/{name}"},
        }


def _step(source: str, event: events.Event, message: str | list[Json]) -> Json:
    return {
        "source": source,
        "timestamp": datetime.fromtimestamp(event.time, UTC).isoformat(),
        "message": message,
    }


def _reply(agent: Transcript, event: events.ModelReplied) -> Json:
    message, usage = event.reply.message, event.reply.usage
    others = usage.model_dump(include={"reasoning_tokens", "cache_write_tokens"})
    return _step("agent", event, message.content) | _given(
        model_name=agent.start.model,
        reasoning_content=message.reasoning,
        metrics={**_metrics(usage), "extra": others},
        llm_call_count=max(usage.calls, 1),
    )


def _metrics(usage: Usage) -> Json:
    return _given(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        cost_usd=usage.cost,
    )


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
