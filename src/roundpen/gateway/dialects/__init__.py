"""The APIs that the gateway passes on. It reads their requests and replies, and translates nothing."""
