"""The chunked form for narrow heads: a block sweeps a whole sequence in chunks of up to 64."""
