"""Offers Roundpen's sandboxes to Inspect, as `sandbox="roundpen"`. Inspect imports this at each start."""

from inspect_ai.util import SandboxEnvironment, sandboxenv


@sandboxenv(name="roundpen")  # type: ignore[untyped-decorator]
def roundpen() -> type[SandboxEnvironment]:
    from roundpen.inspect_plugin.environment import RoundpenEnvironment

    return RoundpenEnvironment
