"""Proximal Newton, for every penalty with a kink: L1, the elastic net, and bounds."""
