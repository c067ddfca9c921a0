from tests.platforms.docker import provider

__all__ = ["provider"]
