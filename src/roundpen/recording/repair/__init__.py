"""Doing a recorded analysis again on new data, with a model for what fails or is stale.

A repair is an ordinary recorded session, which `recorder` leads through the recorded tasks. `steps` gives it the
recorded calls in place of the model's replies, and then leaves the rest to the model with a `briefing`.
"""
