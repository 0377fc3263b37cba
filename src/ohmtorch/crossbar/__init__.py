"""One layer's matrix on its tiles: the config, the state, reads and writes."""
