"""Who leads, and the log that holds every small fact in one agreed order."""
