"""`symfuse bench soak`: long random sequences of calls, with every result checked on the device."""
