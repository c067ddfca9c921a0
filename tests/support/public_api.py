"""Every name that Roundpen exports, with the public members of its classes."""

import importlib
import inspect

PACKAGES = ("roundpen", "roundpen.bench", "roundpen.testing", "roundpen.events")


def public_objects(packages=PACKAGES):
    """Yield each object with its dotted name. Members that come from other libraries' classes are left out."""
    for package in map(importlib.import_module, packages):
        for name in package.__all__:
            exported = getattr(package, name)
            yield f"{package.__name__}.{name}", exported
            owners = exported.__mro__ if inspect.isclass(exported) else ()
            members = {
                each for owner in owners if owner.__module__.startswith("roundpen") for each in vars(owner)
            }
            for member in sorted(members):
                if not member.startswith(("_", "model_", "test_")):
                    yield f"{package.__name__}.{name}.{member}", getattr(exported, member)


def parameters_of(value):
    """The names of a callable's parameters. One that can be passed by position also has its number."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        each.name if each.kind == each.KEYWORD_ONLY else f"{number}:{each.name}"
        for number, each in enumerate(parameters)
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
