"""Stirrup and the OpenAI Agents SDK close with `docker stop`, which waits 10 s for a `tail` that ignores it."""

from unittest.mock import patch

from docker.models.containers import Container

from benchmarks.peers.driver import Driver


class StoppingDriver(Driver):
    """Spares its harness that wait, but for one measure of it."""

    def __init__(self):
        super().__init__()
        self.usual_stop = usual_stop = Container.stop
        Container.stop = lambda container, **_: usual_stop(container, timeout=0)

    async def life_cycle_as_it_comes(self, image):
        with patch.object(Container, "stop", self.usual_stop):
            await self.life_cycle(image)
