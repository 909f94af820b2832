"""What every layer shares: the errors, and the settings from the environment."""
