"""Never hanging: the status page, the flight recorder, and the watchdog over lost ranks."""
