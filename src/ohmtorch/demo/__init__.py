"""`ohmtorch demo`: one network, trained digitally, with pulsed SGD and with TTv2."""
