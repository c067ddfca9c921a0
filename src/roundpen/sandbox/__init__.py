"""The host side of a sandbox: the channel to the guest, and everything that is written once over it."""
