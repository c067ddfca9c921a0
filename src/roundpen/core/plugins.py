"""What other packages add through entry points."""

from typing import TYPE_CHECKING, Any

from roundpen.core.errors import SetupError, describe

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

#: The plug-ins whose code has run in this process.
loaded_plugins: set[str] = set()


def find_plugins(group: str) -> dict[str, "EntryPoint"]:
    """The installed plug-ins of a group, such as "roundpen.clients", by name. None is imported."""
    from importlib.metadata import entry_points

    return {plugin.name: plugin for plugin in entry_points(group=group)}


def load_plugin(plugin: "EntryPoint") -> Any:
    """Import what a plug-in points at: a class, or a function that makes an instance."""
    loaded_plugins.add(plugin.value)
    try:
        loaded = plugin.load()
        if not callable(loaded):
            raise TypeError(f"{plugin.value} is neither a class nor a function")
    except Exception as error:
        package = plugin.dist.name if plugin.dist else plugin.module
        raise SetupError(
            f"The plug-in {plugin.name!r} failed to load: {describe(error)}. Reinstall or remove {package}."
        ) from error
    return loaded
