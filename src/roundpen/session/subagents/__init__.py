"""An agent as a tool of another, and how files pass between the two."""
