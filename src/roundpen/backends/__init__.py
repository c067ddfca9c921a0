"""The ways to start a sandbox. Each subclasses `provider.CodeExecToolProvider`, and `profiles` lists them by name."""
