"""The base of the values that are passed around and stored."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable value that survives a trip through JSON."""

    # Validators are built at first use, which keeps importing the package quick.
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")
