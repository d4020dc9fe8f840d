"""How the gated delta ops become kernel launches. docs/delta-kernels.md has the method."""
