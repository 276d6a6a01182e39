"""Reads a tool's arguments as hosts and their models really send them."""

import json

from evex.core.model import Json
from mcp_bridge.framing import refuse_crowded

_ADDED_BY_HOSTS = frozenset({"wait_for_previous"})  # Gemini adds it to every call


def as_meant(arguments: Json, schema: Json) -> Json:
    """An object or a list may come as JSON in a string, and an argument that is not wanted as `null` or `""`."""
    definitions = schema.get("$defs", {})

    def read(value: object, shape: Json) -> object:
        if "$ref" in shape:
            shape = definitions[shape["$ref"].rpartition("/")[2]]
        if isinstance(value, str) and shape.get("type") in ("object", "array"):
            value = _unwrapped(value)
        if isinstance(value, list) and "items" in shape:
            return [read(item, shape["items"]) for item in value]
        return read_object(value, shape) if isinstance(value, dict) and "properties" in shape else value

    def read_object(given: Json, shape: Json) -> Json:
        known = shape.get("properties", {})
        optional = known.keys() - shape.get("required", ())
        meant = {name: read(value, known.get(name, {})) for name, value in given.items()}
        return {name: value for name, value in meant.items() if not (name in optional and value in (None, ""))}

    return read_object({name: value for name, value in arguments.items() if name not in _ADDED_BY_HOSTS}, schema)


def _unwrapped(text: str) -> object:
    refuse_crowded(text.encode(errors="replace"))
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text  # the tool's own refusal names the argument and its type
