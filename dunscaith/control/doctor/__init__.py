"""`dunscaith doctor`: check a site and a record root."""
