"""Print, as JSON, the public interface of the llmhelper in a folder: its functions, classes, commands and flags."""

import importlib
import inspect
import json
import pkgutil
import re
import sys
from typing import Annotated, get_args, get_origin

PUBLIC = ("llmhelper.operations", "llmhelper.profile", "llmhelper.status", "llmhelper.errors")


def without_validators(annotation):
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def described(value):
    try:
        signature = inspect.signature(value.fget if isinstance(value, property) else value)
    except (TypeError, ValueError):
        return {"parameters": [], "returns": None}
    parameters = [
        {
            "name": each.name,
            "place": None if each.kind is each.KEYWORD_ONLY else place,
            "required": each.default is each.empty,
            "default": re.sub(r" at 0x\w+", "", repr(each.default)),
            "type": re.sub(r" at 0x\w+", "", str(without_validators(each.annotation))),
        }
        for place, each in enumerate(signature.parameters.values())
    ]
    return {"parameters": parameters, "returns": str(signature.return_annotation)}


def of_class(name, cls):
    yield name, described(cls)
    for member in (each for each in vars(cls) if not each.startswith(("_", "model_"))):
        if isinstance(value := getattr(cls, member), property) or inspect.isroutine(value):
            yield f"{name}.{member}", described(value)


def of_modules():
    import llmhelper

    names = (each.name for each in pkgutil.walk_packages(llmhelper.__path__, "llmhelper."))
    for module in map(importlib.import_module, (name for name in names if name.startswith(PUBLIC))):
        for name, value in vars(module).items():
            if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_"):
                whole = f"{module.__name__}.{name}"
                yield from of_class(whole, value) if inspect.isclass(value) else [(whole, described(value))]


def classes_in(interface):
    return re.findall(r"llmhelper(?:\.\w+)+\.[A-Z]\w+", json.dumps(interface))


def of_types_used(interface):
    """The classes of other modules that the interface takes or returns."""
    for name in sorted(set(classes_in(interface)) - set(interface)):
        module, _, cls = name.rpartition(".")
        yield from of_class(name, getattr(importlib.import_module(module), cls))


def under_released_names(interface, released_names):
    """A class that has moved must still be found by its released name, and is then described by that."""
    text = json.dumps(interface)
    for name in released_names:
        module, _, cls = name.rpartition(".")
        found = getattr(importlib.import_module(module), cls)
        text = re.sub(rf"{re.escape(f'{found.__module__}.{cls}')}\b", name, text)
    return json.loads(text)


def of_commands(command, name):
    for word, inner in getattr(command, "commands", {}).items():
        yield from of_commands(inner, f"{name} {word}")
    flags = [
        {"name": flag, "required": each.required, "default": None} for each in command.params for flag in each.opts
    ]
    yield name, {"parameters": flags, "returns": None}


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    import typer

    from llmhelper.cli import app

    interface = dict(of_modules())
    interface |= dict(of_types_used(interface)) | dict(of_commands(typer.main.get_command(app), "llmhelper"))
    print(json.dumps(under_released_names(interface, sys.argv[2:])))
