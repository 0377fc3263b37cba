"""Published devices and configurations."""
