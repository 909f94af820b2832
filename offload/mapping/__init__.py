"""The mapping front end: OpenMP's data environment, in which host arrays have copies on devices."""
