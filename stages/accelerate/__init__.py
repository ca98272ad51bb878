"""A wing: it makes builds and kernels faster by way of tinygrad's private names. The core works without it."""
