from functools import partial

from tests.platforms import docker

provider = partial(docker.provider, runtime="runsc")
