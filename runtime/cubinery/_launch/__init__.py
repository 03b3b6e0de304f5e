"""From a checked call to the driver, for any kernel."""
