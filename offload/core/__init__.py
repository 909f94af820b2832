"""The dispatcher: one `Transfer` in, checked, normalised and handed to a plugin."""
