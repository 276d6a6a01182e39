"""Generates the references of tools, settings and a Child's states. `scripts/references` writes them."""

import json
import tempfile

from evex.core.roles import CHILD_ACTIONS, MAIN_ACTIONS
from evex.missions.rules.states import STATES
from evex.settings import Settings
from evex.wiring.service import Service
from tests.rigs import PROJECT

MARKER = "<!-- scripts/references generates the rest of this page from the code. -->"


class Table:
    """One row for each key of a model, at any depth."""

    def __init__(self, model):
        self._schema = model.model_json_schema()
        self._seen = {}

    def lines(self, heading):
        rows = [f"| {' | '.join(row)} |" for row in self._rows(self._schema, "")]
        return [f"| {heading} | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""] if rows else []

    def _rows(self, schema, prefix):
        for key, field in schema.get("properties", {}).items():
            name, own = prefix + key, self._resolved(field)
            inner, step = own, "."
            if isinstance(own.get("items"), dict):
                inner, step = self._resolved(own["items"]), "[]."
            elif isinstance(own.get("additionalProperties"), dict):
                inner, step = self._resolved(own["additionalProperties"]), ".NAME."
            first = self._seen.setdefault(id(inner), name) if "properties" in inner else None
            meaning = [
                field.get("description", ""),
                f"The same keys as `{first}`." if first not in (None, name) else "",
            ]
            meaning = " ".join(" ".join(meaning).split()).replace("|", r"\|")
            required = key in schema.get("required", ())
            default = "" if field.get("default") in (None, [], "") else f"`{json.dumps(field['default'])}`"
            if meaning or required or "properties" not in own:
                yield f"`{name}`", self._type(own), "required" if required else default, meaning
            if first == name:
                yield from self._rows(inner, name + step)

    def _resolved(self, schema):
        if len(options := [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]) == 1:
            return self._resolved(options[0])
        return self._schema["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def _type(self, schema):
        schema = self._resolved(schema)
        if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
            return ", ".join(f"`{choice}`" for choice in choices)
        if "anyOf" in schema:
            return " or ".join(self._type(each) for each in schema["anyOf"] if each != {"type": "null"})
        if schema.get("type") == "array":
            size = f" of up to {schema['maxItems']:,}" if "maxItems" in schema else ""
            return f"list{size}: {self._type(schema['items'])}"
        words = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "maxLength": "up to"}
        bounds = [f"{word} {schema[key]:,}".removesuffix(".0") for key, word in words.items() if key in schema]
        return " ".join([schema.get("format") or schema.get("type", "any"), *bounds])


def tools():
    with tempfile.TemporaryDirectory() as folder:
        places = {"allowedRoots": [folder], "stateDir": f"{folder}/state", "workspace": {"root": f"{folder}/work"}}
        table = Service(Settings.model_validate(places)).operations.tools
    lines = []
    for tool in table.values():
        callers = (
            [f"local hosts, in {names}"] if (names := " or ".join(f"`{group}`" for group in tool.toolsets)) else []
        )
        callers += ["Mains and deputies"] * (tool.name in MAIN_ACTIONS) + ["Children"] * (tool.name in CHILD_ACTIONS)
        audience = f"For {'; '.join(callers)}.{' Only while Manus is on.' * tool.remote}"
        lines += [f"## {tool.name}", "", tool.description, "", audience, "", *Table(tool.arguments).lines("Argument")]
    return lines


def settings():
    return ["## Keys", "", *Table(Settings).lines("Key")]


def states():
    """`canceling` can follow any state, which one note says better than nine arrows."""
    arrows = [f"    {state.name} --> {then}" for state in STATES for then in state.leads_to]
    diagram = ["stateDiagram-v2", "    [*] --> preparing", *arrows, "    note right of canceling: from any state"]
    rows = [
        f"| `{one.name}` | {one.meaning} | {f'`{one.status}`' if one.status else 'How it ended'} |" for one in STATES
    ]
    return ["```mermaid", *diagram, "```", "", "| State | Meaning | `status` |", "|---|---|---|", *rows, ""]


PAGES = {
    PROJECT / "docs/architecture.md": states,
    PROJECT / "docs/tools.md": tools,
    PROJECT / "docs/configuration.md": settings,
}


def current(page):
    return "\n".join([page.read_text().partition(MARKER)[0] + MARKER, "", *PAGES[page]()])


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page))
