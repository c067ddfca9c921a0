"""How much of a user's data may go into a record, and to a model."""

from typing import Literal

Redaction = Literal["none", "metadata_only", "strict"]
#: From the mode that sends the model least to the one that sends it most.
ProfileMode = Literal["none", "schema", "values"]
