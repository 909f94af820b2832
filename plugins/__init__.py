"""The plugins that ship with offload. The core finds them through entry points."""
