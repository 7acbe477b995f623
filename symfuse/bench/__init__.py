"""`symfuse bench` and `symfuse tune`. The command line and the JSON format are the public parts."""
