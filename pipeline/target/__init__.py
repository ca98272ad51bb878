"""What a build is for: a target's settings, its toolchain, and the processes that run its stages."""
