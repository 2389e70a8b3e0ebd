"""The record root: events, and the state folded from them."""
