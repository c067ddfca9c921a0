"""What a model can call: `base` defines a tool, `code` and `files` work in the sandbox, and the rest are optional."""
