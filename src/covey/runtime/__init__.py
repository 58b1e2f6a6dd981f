"""Running plans: the round loop, the server's side, a party's stages and what travels."""
