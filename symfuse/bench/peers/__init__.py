"""The libraries that symfuse is compared with, each in all of its settings that might win."""
