"""`symfuse doctor`: what this machine has, whether symfuse works on it, and how to fix it."""
