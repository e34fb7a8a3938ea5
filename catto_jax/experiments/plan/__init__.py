"""`catto plan`: whether a run fits some accelerators, found without them."""
