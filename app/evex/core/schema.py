from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from evex.core.model import Json


class _Compact(GenerateJsonSchema):
    """Hosts put every schema in every prompt, so leave out what tells a model nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def str_schema(self, schema: Any) -> Json:
        return {key: value for key, value in super().str_schema(schema).items() if (key, value) != ("minLength", 1)}

    def int_schema(self, schema: Any) -> Json:
        # Anthropic's API is reported to refuse a whole request over a bound past 32 bits. Calls are still held to it.
        facts = super().int_schema(schema).items()
        return {key: value for key, value in facts if not (isinstance(value, int) and abs(value) >= 2**31)}

    def nullable_schema(self, schema: Any) -> Json:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Json:
        if schema.get("default") in (None, (), ""):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def model_schema(self, schema: Any) -> Json:
        # A model's docstring is written for programmers. Gemini adds an argument, so the top must stay open.
        dropped = ("title", "description", "additionalProperties")
        return {key: value for key, value in super().model_schema(schema).items() if key not in dropped}


def compact_schema(model: type[BaseModel]) -> Json:
    return model.model_json_schema(schema_generator=_Compact)
