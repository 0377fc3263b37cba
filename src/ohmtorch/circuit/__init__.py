"""Circuit effects between the weights and the readout: slicing, stuck devices, wire resistance."""
