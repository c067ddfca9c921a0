"""JSON schemas without the parts that only cost tokens."""

from typing import Any

from pydantic import BaseModel


def slim_schema(model: type[BaseModel]) -> dict[str, Any]:
    """A model's schema, less the titles that repeat each field's name."""
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

        def is_instance_schema(self, schema: Any) -> dict[str, Any]:
            if (kind := schema["cls"]).__module__.partition(".")[0] not in (
                "pandas",
                "polars",
                "pyarrow",
                "numpy",
            ):
                return super().is_instance_schema(schema)
            return {"type": "object", "title": kind.__name__, "description": "Only code can pass this."}

    schema = model.model_json_schema(schema_generator=Untitled)
    schema.pop("title", None)
    return schema
