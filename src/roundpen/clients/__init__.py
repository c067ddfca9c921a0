"""Model clients. Importing one loads no SDK: that happens in a thread, when the client first connects."""
