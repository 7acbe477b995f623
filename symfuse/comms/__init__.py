"""Plain collectives, one to a file, and the routes and checks that they share."""
