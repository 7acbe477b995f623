"""`symfuse bench engine`: a whole serving engine, timed through its HTTP interface."""
