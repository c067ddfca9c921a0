"""The vocabulary that every other package shares: messages, tools, usage, events and errors."""
