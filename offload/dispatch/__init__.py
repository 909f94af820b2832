"""From blocks to plugins: validation, the executor and its fallbacks, and the scheduler of queued work."""
