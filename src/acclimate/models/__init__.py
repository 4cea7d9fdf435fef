"""Load networks and split them into an encoder and a head."""
