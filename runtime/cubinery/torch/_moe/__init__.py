"""An expert layer."""
