"""The queues front end: copies that run in order, while the caller goes on."""
