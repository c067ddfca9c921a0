"""What the local and Docker backends share in order to install a provider's `packages`."""
