"""Sandboxes in Docker containers. The SDK is imported when the first one opens."""
