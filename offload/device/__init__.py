"""Devices: the plugin contract, finding and numbering plugins, events, and allocation."""
