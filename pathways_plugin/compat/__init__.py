"""The only code that touches private or unstable API of JAX and jaxlib."""
