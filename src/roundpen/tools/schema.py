"""JSON schemas without the parts that only cost tokens."""

from typing import Any

from pydantic import BaseModel


def slim_schema(model: type[BaseModel]) -> dict[str, Any]:
    """A model's schema, less the titles that repeat each field's name."""
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    schema = model.model_json_schema(schema_generator=Untitled)
    schema.pop("title", None)
    return schema
