"""A whole SGLang engine, with and without the plugin."""
