"""The chunked form for few or wide heads: the whole card takes one chunk of up to 2,048."""
