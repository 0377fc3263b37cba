"""Device models: their fields, their device-to-device variation, and their pulse response."""
