"""A service: one ordinary job for each replica, all made from one template."""
