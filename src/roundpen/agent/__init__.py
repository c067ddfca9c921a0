"""The objects that a program starts from: `Agent`, `StepAgent`, their configs, and saved runs."""
