"""The public functions and classes. An operation's function is its only signature and docstring."""
